"""Choosing a token that fits the text and speaks for the wanted label."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cfbench.core.errors import UserError
from cfbench.models.batching import on_device

PLAUSIBLE_SHARE = 0.05
# A narrow slot may have no candidate that fits. Below this share of the best token's probability,
# a candidate loses to leaving the word as it is.
NARROW_SLOT_SHARE = 0.001


class Candidates(NamedTuple):
    """One place to fill."""

    allowed: np.ndarray  # (vocabulary,)
    is_narrow: bool


def guided_scores(toward: torch.Tensor, away: torch.Tensor, allowed: torch.Tensor, guidance: float) -> torch.Tensor:
    """(places, vocabulary), minus infinity for tokens that are out.

    `toward` is log q of the editor told the wanted label, and `away` of the editor told the label to move away from.
    Without the floor, guidance would pick tokens that are merely less impossible under the wanted label.
    """
    open_to = toward.masked_fill(~allowed, -math.inf)
    implausible = open_to < open_to.amax(-1, keepdim=True) + math.log(PLAUSIBLE_SHARE)
    return (toward - away).mul_(guidance).add_(open_to).masked_fill_(implausible, -math.inf)


def best_tokens(
    toward: torch.Tensor, away: torch.Tensor, choices: Sequence[Candidates], guidance: float, count: int
) -> torch.Tensor:
    """(places, count, 3), best first: the token, its score and its log q. It stays on the device."""
    allowed = on_device(torch.from_numpy(np.stack([choice.allowed for choice in choices])), toward.device)
    if narrow := [i for i, choice in enumerate(choices) if choice.is_narrow]:
        at = on_device(narrow, toward.device)
        allowed[at] &= toward[at] >= toward[at].amax(-1, keepdim=True) + math.log(NARROW_SLOT_SHARE)
    scores = guided_scores(toward, away, allowed, guidance)
    best, tokens = scores.topk(count) if count > 1 else scores.max(-1, keepdim=True)
    return torch.stack([tokens.float(), best, toward.gather(1, tokens)], dim=-1)


def to_host(values: torch.Tensor) -> list[Any]:
    """From the device, which has to be waited for: once for many texts."""
    values = values.cpu()
    if values.isnan().any():  # or the editor would quietly change nothing, and every method would score 50
        raise UserError(
            "The editor's or generator's probabilities are not numbers. Use --dtype float32, or check its weights."
        )
    return values.tolist()
