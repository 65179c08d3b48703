"""How surprising a text is to a causal predictor: the paper's measure of being out of distribution."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from cfbench.models.batching import in_passes, on_device
from cfbench.models.reading import Reader
from cfbench.models.tree import TokenTree
from cfbench.predictors.causal import CausalPredictor
from cfbench.predictors.encoding import Row

MOST_LOGITS = 2**28  # in one pass: a gigabyte


class Scored(NamedTuple):
    """A row up to its last scored token."""

    ids: tuple[int, ...]
    attention: tuple[int, ...]
    positions: tuple[int, ...]


@torch.no_grad()
def mean_nll(predictor: CausalPredictor, texts: Sequence[tuple[Row, Sequence[int]]]) -> list[float | None]:
    """Nats for each token at the given positions of each row, or None where no token can be scored."""
    wanted = [_scored(row, positions) for row, positions in texts]
    budget = predictor.hardware.budget("forward")
    budget = replace(budget, tokens=min(budget.tokens, MOST_LOGITS // len(predictor.tokenizer)))
    distinct = {one for one in wanted if one}
    # A hidden token is scored too, and the tree has no node for it.
    hiding = sorted((one for one in distinct if not all(one.attention)), key=lambda one: (len(one.ids), one))
    whole = sorted(distinct.difference(hiding))
    with predictor.feeder.feeding():
        longest = max((len(one.ids) for one in whole), default=0)
        plain, fastest = (
            partial(_losses, one) for one in (predictor.readers.plain, predictor.readers.fastest(longest))
        )
        passes = in_passes(plain, hiding, [len(one.ids) for one in hiding], budget, pads=True)
        passes += in_passes(fastest, whole, [len(one.positions) for one in whole], budget, pads=False)
    found = dict(zip(hiding + whole, torch.cat(passes).tolist() if passes else [], strict=True))
    return [found[one] if one else None for one in wanted]


def _scored(row: Row, positions: Sequence[int]) -> Scored | None:
    """A stand-in embedding is no word of the vocabulary, and nothing forecasts the first token in sight."""
    first_seen = row.attention.index(1) if 1 in row.attention else len(row.ids)
    own = tuple(sorted(i for i in positions if i > first_seen and row.ids[i] >= 0))
    return Scored(row.ids[: own[-1] + 1], row.attention[: own[-1] + 1], own) if own else None


def _losses(reader: Reader, batch: list[Scored]) -> torch.Tensor:
    rows = [one.ids[:-1] for one in batch]
    places = [(number, position - 1) for number, one in enumerate(batch) for position in one.positions]
    if isinstance(reader, TokenTree):
        logits = reader.logits(rows, places)
        reader.keep_last_row(len(rows[-1]))
    else:
        logits = reader.logits(rows, places, attention=[one.attention[:-1] for one in batch])
    targets = on_device([one.ids[position] for one in batch for position in one.positions], logits.device)
    losses = F.cross_entropy(logits, targets, reduction="none")
    return torch.stack([part.mean() for part in losses.split([len(one.positions) for one in batch])])
