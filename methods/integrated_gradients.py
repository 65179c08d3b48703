"""Integrated gradients, for the whole text at once or for one token at a time."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from cfbench import Item, Passes, method
from cfbench.attribution import Baseline, Probe, gradients_in_turn, target_minus_foil

if TYPE_CHECKING:
    from torch import Tensor

Steps = Annotated[int, Field(gt=0, le=2000)]


@method(
    "ig",
    batched=True,
    passes=lambda units, steps, baseline: Passes(gradients=steps, objectives=2),
    citation="Sundararajan, Taly and Yan 2017",
    needs="gradients",
)
def ig(items: list[Item], steps: Steps = 5, baseline: Baseline = "zero") -> list[np.ndarray]:
    """Kamahi and Yaghoobzadeh's variant of integrated gradients, for the target's minus the foil's log-probability.

    Without labels: Integrated gradients of the margin.
    """
    found = integrated_gradients(items, steps, baseline)
    return [target_minus_foil(values) if items[0].decision == "label" else values[0] for values in found]


@method(
    "sig",
    passes=lambda units, steps, baseline: Passes(gradients=units * steps),
    citation="Enguehard 2023",
    needs="gradients",
)
def sig(item: Item, steps: Steps = 5, baseline: Baseline = "mask") -> np.ndarray:
    """Sequential integrated gradients of the margin: one token moves at a time, and the others stay."""
    origin = item.baseline(baseline)
    distances = item.embeddings - origin
    work = [(token, share, weight) for token in range(len(distances)) for share, weight in _path(steps)]
    probes = [Probe(item.encoded, item.margin, partial(_moved, origin, share, token)) for token, share, _ in work]
    totals = np.zeros(len(distances))
    for (token, _, weight), gradient in zip(work, gradients_in_turn(item.predictor, probes), strict=True):
        totals[token] += weight * float(gradient[0, token] @ distances[token])
    return item.to_units(totals)


def integrated_gradients(items: list[Item], steps: int, baseline: Baseline) -> list[np.ndarray]:
    """Return each item's attributions (2, units) for the target and the foil. The text moves, and the prompt stays.

    For a choice or an answer they are those of the margin (1, units).
    """
    origin = items[0].baseline(baseline)
    distances = [item.embeddings - origin for item in items]
    work = [(i, share, weight) for i in range(len(items)) for share, weight in _path(steps)]
    probes = [_probe(items[i], origin, share) for i, share, _ in work]
    totals = [np.zeros((2 if item.decision == "label" else 1, len(item.units))) for item in items]
    for (i, _, weight), gradient in zip(work, gradients_in_turn(items[0].predictor, probes), strict=True):
        totals[i] += weight * items[i].to_units((gradient * distances[i]).sum(-1))
    return totals


def _path(steps: int) -> list[tuple[float, float]]:
    """Return the Gauss-Legendre points and weights, scaled from [-1, 1] to [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    return list(zip((nodes + 1) / 2, weights / 2, strict=True))


def _moved(origin: "Tensor", share: float, tokens: int | slice, embeddings: "Tensor") -> "Tensor":
    """Put the embeddings of `tokens` this `share` of the way from the origin to their own values."""
    points = embeddings.float().clone()
    points[tokens] = origin.to(points.device).lerp(points[tokens], share)
    return points


def _probe(item: Item, origin: "Tensor", share: float) -> Probe:
    import torch

    move = partial(_moved, origin, share, slice(None))
    if item.decision != "label":
        return Probe(item.encoded, item.margin, move)
    return Probe(
        item.encoded,
        objectives=lambda scores: torch.stack([scores.log_softmax(-1)[label] for label in (item.target, item.foil)]),
        move=move,
        relative=True,
    )
