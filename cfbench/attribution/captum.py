"""The adapter behind `Item.captum`, which runs any of Captum's attribution algorithms on an item's margin."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from cfbench.models.heads import replaced

if TYPE_CHECKING:
    from cfbench.attribution.item import Item
    from cfbench.predictors.base import TransformerPredictor

RESCALED_BY_CAPTUM = (
    torch.nn.ReLU,
    torch.nn.ELU,
    torch.nn.LeakyReLU,
    torch.nn.Sigmoid,
    torch.nn.Tanh,
    torch.nn.Softplus,
)


class Margin(torch.nn.Module):
    """Maps the embeddings of an item's text (rows, tokens, width) to its margin (rows, 1), in one ordinary pass."""

    def __init__(self, item: Item, predictor: TransformerPredictor) -> None:
        super().__init__()
        self.item, self.predictor = item, predictor
        self.model = predictor.model  # a submodule, so that Captum's hooks find its layers
        self.stand_ins = torch.nn.ModuleList()  # see _with_rescaled_activations

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        return self.item.margin(self.predictor.scores_at(self.item.encoded, embeddings)).unsqueeze(1)


def captum_scores(
    item: Item, predictor: TransformerPredictor, algorithm: Any, baseline: str | None, **arguments: Any
) -> np.ndarray:
    """Call `algorithm(margin).attribute(embeddings, **arguments)`, and sum the result over each unit."""
    embeddings = item.embeddings.unsqueeze(0).requires_grad_()
    if baseline is not None:
        arguments["baselines"] = item.baseline(baseline).expand_as(embeddings).contiguous()
    margin = Margin(item, predictor)
    with _with_rescaled_activations(margin), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting (forward, )?backward hooks")
        attributions = algorithm(margin).attribute(embeddings, **arguments)
    return item.to_units(attributions.detach()[0].sum(-1))


@contextmanager
def _with_rescaled_activations(margin: Margin) -> Iterator[None]:
    """Make Captum's DeepLIFT apply its rescale rule to every activation.

    Captum has no rule for GELU or SiLU, and would silently use their plain gradient. It picks layers by their type, but
    the rescale rule reads only a layer's input and output. So each such activation is called through a stand-in whose
    type Captum knows, and which computes the original function.
    """
    from transformers.activations import ACT2CLS

    kinds = {entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()} | {torch.nn.GELU}
    with ExitStack() as stack:
        for part in margin.model.modules():
            if type(part) in kinds and type(part) not in RESCALED_BY_CAPTUM:
                stand_in = torch.nn.Softplus()
                margin.stand_ins.append(stand_in)
                stack.enter_context(replaced(stand_in, "forward", part.forward))
                stack.enter_context(replaced(part, "forward", stand_in.__call__))
        yield
