"""Any of Captum's attributions as a method."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from cfbench.attribution.item import Item
from cfbench.models.heads import replaced

RESCALED_BY_CAPTUM = (
    torch.nn.ReLU,
    torch.nn.ELU,
    torch.nn.LeakyReLU,
    torch.nn.Sigmoid,
    torch.nn.Tanh,
    torch.nn.Softplus,
)


class Margin(torch.nn.Module):
    """From the embeddings of an item's text (rows, tokens, width) to its margin (rows, 1), in one plain pass."""

    def __init__(self, item: Item) -> None:
        super().__init__()
        self.item, self.model = item, item.predictor.model  # as a part, so that Captum's hooks find its layers
        self.stand_ins = torch.nn.ModuleList()  # see _knowing_activations

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        return self.item.margin(self.item.predictor.scores_at(self.item.encoded, embeddings)).unsqueeze(1)


def captum_scores(item: Item, algorithm: Any, baseline: str | None, **arguments: Any) -> np.ndarray:
    """(units,): `algorithm(Margin(item)).attribute(embeddings, **arguments)`, summed over each unit."""
    embeddings = item.embeddings.unsqueeze(0).requires_grad_()
    if baseline is not None:
        arguments["baselines"] = item.baseline(baseline).expand_as(embeddings).contiguous()
    margin = Margin(item)
    with _knowing_activations(margin), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting (forward, )?backward hooks")
        found = algorithm(margin).attribute(embeddings, **arguments)
    return item.to_units(found.detach()[0].sum(-1))


@contextmanager
def _knowing_activations(margin: Margin) -> Iterator[None]:
    """Captum's DeepLIFT has no rule for GELU or SiLU, and would silently use their plain gradient.

    It picks layers by their type, but its rescale rule reads only a layer's input and output. So each such activation
    is called through a stand-in of a type that Captum knows, which computes the activation's own function.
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
