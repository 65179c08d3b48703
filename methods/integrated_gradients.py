"""Integrated gradients (Sundararajan, Taly and Yan 2017)."""

from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from cfbench import Item, Passes, method
from cfbench.attribution.contrast import target_minus_foil
from cfbench.attribution.item import Probe

if TYPE_CHECKING:
    import torch

Baseline = Literal["zero", "pad"]
STEPS_AT_ONCE = 8  # each step holds a gradient for every token of every item


@method("ig", batched=True, passes=lambda units, steps, baseline: Passes(gradients=steps, objectives=2))
def ig(
    items: list[Item], steps: Annotated[int, Field(gt=0, le=2000)] = 5, baseline: Baseline = "zero"
) -> list[np.ndarray]:
    """Integrated gradients of the target's minus the foil's log-probability."""
    return [target_minus_foil(values) for values in integrated_gradients(items, steps, baseline)]


def integrated_gradients(items: list[Item], steps: int, baseline: Baseline) -> list[np.ndarray]:
    """For each item (2, units): the target's and the foil's attributions. Only the text moves; the prompt stays."""
    predictor = items[0].predictor
    origin = predictor.stand_in_embedding("pad").float() * (baseline == "pad")
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    path = list(zip((nodes + 1) / 2, weights / 2, strict=True))  # moved from [-1, 1] to [0, 1]
    distances = [item.embeddings - origin.cpu() for item in items]
    totals = [np.zeros((2, len(item.units))) for item in items]
    for first in range(0, steps, STEPS_AT_ONCE):
        work = [(i, node, weight) for i in range(len(items)) for node, weight in path[first : first + STEPS_AT_ONCE]]
        gradients = predictor.gradients([_probe(items[i], origin, node) for i, node, _ in work])
        for (i, _, weight), gradient in zip(work, gradients, strict=True):
            totals[i] += weight * items[i].to_units((gradient * distances[i]).sum(-1))
    return totals


def _probe(item: Item, origin: "torch.Tensor", share: float) -> Probe:
    import torch

    return Probe(
        item.encoded,
        objectives=lambda scores: torch.stack([scores.log_softmax(-1)[label] for label in (item.target, item.foil)]),
        move=lambda embeddings: origin + share * (embeddings - origin),
        relative=True,
    )
