"""Choosing a token that fits the text and speaks for the wanted label."""

import math

import torch

PLAUSIBLE_SHARE = 0.05
# A partly kept word may have one candidate or none that fits. Below this share of the best token's probability,
# a candidate loses to leaving the word as it is.
COMPLETION_SHARE = 0.001


def guided_scores(log_q: torch.Tensor, allowed: torch.Tensor, guidance: float) -> torch.Tensor:
    """(..., vocabulary) from log q of shape (..., views, vocabulary); minus infinity for tokens that are out.

    The first view is the editor told the wanted label, the last the editor told the label to move away from.
    Without the floor, guidance would pick tokens that are merely less impossible under the wanted label.
    """
    toward, away = log_q[..., 0, :], log_q[..., -1, :]
    best = toward.masked_fill(~allowed, -math.inf).amax(-1, keepdim=True)
    plausible = allowed & (toward >= best + math.log(PLAUSIBLE_SHARE))
    return (toward + guidance * (toward - away)).masked_fill(~plausible, -math.inf)


def choose(log_q: torch.Tensor, allowed: torch.Tensor, guidance: float, optional: bool = False) -> int | None:
    """The best token for one place. None where none is allowed, or the choice is `optional` and none fits."""
    if optional:
        allowed = allowed & (log_q[0] >= log_q[0].max() + math.log(COMPLETION_SHARE))
    score, token = guided_scores(log_q, allowed, guidance).max(-1)
    return int(token) if score > -math.inf else None
