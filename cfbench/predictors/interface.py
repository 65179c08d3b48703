"""The interface of every predictor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from cfbench.predictors.encoding import Encoded


@dataclass(frozen=True)
class Probe:
    """A request for gradients at the embeddings of an example's text tokens."""

    encoded: Encoded
    objectives: Callable[[torch.Tensor], torch.Tensor]  # from label scores (labels,) to one value, or (objectives,)
    move: Callable[[torch.Tensor], torch.Tensor] | None = None  # from the embeddings to where to take the gradient
    relative: bool = False  # the objectives stay the same when all scores shift alike, which can save backward passes
