"""Guidance: choosing a token that both fits the text and points toward the target label.

As in classifier-free guidance, the editor reads the text under two labels, and tokens that are likelier under the
target label get a bonus. "log q" is the editor's log-probability.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cfbench.core.errors import UserError
from cfbench.models.batching import on_device

PLAUSIBLE_SHARE = 0.05  # a token is plausible if it has at least this fraction of the best token's probability
# A narrow slot (see `Slot.is_narrow`) may have no candidate that fits the text. If all of them have less than this
# fraction of the best token's probability, the word is left unchanged.
NARROW_SLOT_SHARE = 0.001


class Candidates(NamedTuple):
    """The tokens that may be written at one position."""

    allowed: np.ndarray  # a boolean mask of shape (vocabulary,)
    is_narrow: bool


def guided_scores(toward: torch.Tensor, away: torch.Tensor, allowed: torch.Tensor, guidance: float) -> torch.Tensor:
    """Return `toward + guidance * (toward - away)`, with minus infinity for forbidden and implausible tokens.

    `toward` is log q under the target label, and `away` under the label to move away from. All tensors have shape
    (places, vocabulary). Without the plausibility limit, guidance would pick very unlikely tokens just because they are
    even less likely under the other label.
    """
    allowed_log_q = toward.masked_fill(~allowed, -math.inf)
    implausible = allowed_log_q < allowed_log_q.amax(-1, keepdim=True) + math.log(PLAUSIBLE_SHARE)
    return (toward - away).mul_(guidance).add_(allowed_log_q).masked_fill_(implausible, -math.inf)


def best_tokens(
    toward: torch.Tensor, away: torch.Tensor, choices: Sequence[Candidates], guidance: float, count: int
) -> torch.Tensor:
    """Return the `count` best tokens for each place, best first, without leaving the device.

    The result has shape (places, count, 3): the token's id, its guided score and its log q.
    """
    allowed = on_device(torch.from_numpy(np.stack([choice.allowed for choice in choices])), toward.device)
    if narrow := [i for i, choice in enumerate(choices) if choice.is_narrow]:
        narrow_rows = on_device(narrow, toward.device)
        allowed[narrow_rows] &= toward[narrow_rows] >= toward[narrow_rows].amax(-1, keepdim=True) + math.log(
            NARROW_SLOT_SHARE
        )
    scores = guided_scores(toward, away, allowed, guidance)
    best, tokens = scores.topk(count) if count > 1 else scores.max(-1, keepdim=True)
    return torch.stack([tokens.float(), best, toward.gather(1, tokens)], dim=-1)


def to_host(values: torch.Tensor) -> list[Any]:
    """Copy a tensor to the CPU as nested lists, and raise a UserError if it contains NaN.

    The copy waits for the device, so call this once for many texts.
    """
    values = values.cpu()
    if values.isnan().any():  # otherwise the editor would silently change nothing, and all methods would score 50
        raise UserError(
            "The editor's or generator's probabilities are not numbers (NaN). Use --dtype float32, "
            "or check its weights."
        )
    return values.tolist()
