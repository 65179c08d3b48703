"""Choosing a token that fits the text and speaks for the wanted label."""

import math

import torch

from cfbench.editors.slots import Slot
from cfbench.errors import UserError

PLAUSIBLE_SHARE = 0.05
# A narrow slot may have no candidate that fits. Below this share of the best token's probability,
# a candidate loses to leaving the word as it is.
NARROW_SLOT_SHARE = 0.001


def guided_scores(log_q: torch.Tensor, allowed: torch.Tensor, guidance: float) -> torch.Tensor:
    """(..., vocabulary) from log q of shape (..., views, vocabulary); minus infinity for tokens that are out.

    The first view is the editor told the wanted label, the last the editor told the label to move away from.
    Without the floor, guidance would pick tokens that are merely less impossible under the wanted label.
    """
    if log_q.isnan().any():  # or the editor would quietly change nothing, and every method would score 50
        raise UserError("The editor's probabilities are not numbers. Use --dtype float32, or check its weights.")
    toward, away = log_q[..., 0, :], log_q[..., -1, :]
    best = toward.masked_fill(~allowed, -math.inf).amax(-1, keepdim=True)
    plausible = allowed & (toward >= best + math.log(PLAUSIBLE_SHARE))
    return (toward + guidance * (toward - away)).masked_fill(~plausible, -math.inf)


def candidates(log_q: torch.Tensor, allowed: torch.Tensor, guidance: float, count: int, slot: Slot) -> dict[int, float]:
    """Up to `count` tokens for one place in the slot with their scores, best first."""
    if slot.is_narrow:
        allowed = allowed & (log_q[0] >= log_q[0].max() + math.log(NARROW_SLOT_SHARE))
    best = guided_scores(log_q, allowed, guidance).topk(count)
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return {token: score for token, score in pairs if score > -math.inf}
