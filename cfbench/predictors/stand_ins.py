"""What stands in for the pad, mask and unknown tokens where a tokenizer has none."""

from dataclasses import dataclass
from typing import Any

import torch

from cfbench.digests import keyed_rng

MEAN, DRAWN = -1, -2  # ids of the two embeddings that no vocabulary has
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class StandIn:
    id: int
    spelling: str  # how records show it
    rule: str


def choose_stand_ins(tokenizer: Any, vocabulary_size: int) -> dict[str, StandIn]:
    control = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.sep_token, tokenizer.cls_token}
    chosen = {}
    for role in ("pad", "mask", "unk"):
        token, id_ = getattr(tokenizer, f"{role}_token"), getattr(tokenizer, f"{role}_token_id")
        # The spelling gives away a borrowed token: SmolLM2's "unknown" is <|endoftext|>, which has no other role.
        if token and token not in control and role in token.lower() and id_ < vocabulary_size:
            chosen[role] = StandIn(id_, token, f"token {token}")
        elif role == "unk":
            chosen[role] = StandIn(DRAWN, "<unk>", "drawn embedding")
        else:
            chosen[role] = StandIn(MEAN, f"<{role}>", "mean embedding")
    return chosen


@torch.no_grad()
def stand_in_embeddings(layer: Any, vocabulary_size: int) -> dict[int, torch.Tensor]:
    """The embeddings' mean, and one seeded draw with their mean and spread in each dimension."""
    total = squares = torch.zeros((), dtype=torch.float64)
    # Through the layer and not its weights, since Gemma's layer scales them.
    for ids in torch.arange(vocabulary_size, device=layer.weight.device).split(_ROWS_AT_ONCE):
        vectors = layer(ids).cpu().double()
        total, squares = total + vectors.sum(0), squares + vectors.square().sum(0)
    mean = total / vocabulary_size
    spread = (squares / vocabulary_size - mean.square()).clamp(min=0).sqrt()
    drawn = mean + spread * torch.from_numpy(keyed_rng("unknown token").standard_normal(len(mean)))
    return {MEAN: mean.to(layer.weight), DRAWN: drawn.to(layer.weight)}
