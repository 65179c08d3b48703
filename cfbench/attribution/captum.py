"""Any of Captum's attributions as a method."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from cfbench.attribution.item import Item


class Margin(torch.nn.Module):
    """From the embeddings of an item's text (rows, tokens, width) to its margin (rows, 1), in one plain pass."""

    def __init__(self, item: Item) -> None:
        super().__init__()
        self.item, self.model = item, item.predictor.model  # as a part, so that Captum's hooks find its layers

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        return self.item.margin(self.item.predictor.scores_at(self.item.encoded, embeddings)).unsqueeze(1)


def captum_scores(item: Item, algorithm: Any, baseline: str | None, **arguments: Any) -> np.ndarray:
    """(units,): `algorithm(Margin(item)).attribute(embeddings, **arguments)`, summed over each unit."""
    embeddings = item.embeddings.unsqueeze(0).requires_grad_()
    if baseline is not None:
        arguments["baselines"] = item.baseline(baseline).expand_as(embeddings).contiguous()
    with _knowing_activations(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting (forward, )?backward hooks")
        found = algorithm(Margin(item)).attribute(embeddings, **arguments)
    return item.to_units(found.detach()[0].sum(-1))


@contextmanager
def _knowing_activations() -> Iterator[None]:
    """Captum's DeepLIFT has no rule for GELU or SiLU, and would pass them over without a word."""
    from captum.attr._core.deep_lift import SUPPORTED_NON_LINEAR, nonlinear
    from transformers.activations import ACT2CLS

    kinds = {entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()} | {torch.nn.GELU}
    added = kinds - SUPPORTED_NON_LINEAR.keys()
    SUPPORTED_NON_LINEAR.update(dict.fromkeys(added, nonlinear))
    try:
        yield
    finally:
        for kind in added:
            del SUPPORTED_NON_LINEAR[kind]
