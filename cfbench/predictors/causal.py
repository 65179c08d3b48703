"""A causal language model as the predictor."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from cfbench.models import probing
from cfbench.models.batching import BatchLimit, in_passes, on_device
from cfbench.models.hardware import Hardware
from cfbench.models.heads import TokenIndex
from cfbench.models.prefix_tree import GAP, PrefixTree
from cfbench.models.readers import PlainReader, Reader, Readers
from cfbench.models.tokens import common_prefix_length
from cfbench.predictors.base import Pass, R, TransformerPredictor, input_of
from cfbench.predictors.encoding import PromptEncoder
from cfbench.predictors.feeding import FIRST_PATCH
from cfbench.predictors.interface import Row

MOST_LOGITS = 2**28  # in one pass: a gigabyte


class CausalPredictor(TransformerPredictor):
    """A label's score is the logit of its first token after the prompt.

    Where two labels share their first token, it is the sum of the log-probabilities of all the label's tokens.
    """

    family = "causal"

    def __init__(
        self, model: Any, encoder: PromptEncoder, labels: Sequence[str], fields: Sequence[str], hardware: Hardware
    ) -> None:
        super().__init__(model, encoder, labels, hardware)
        self.label_ids = encoder.label_ids(labels, fields)
        if len({ids[0] for ids in self.label_ids}) == len(labels):
            self.label_ids = [ids[:1] for ids in self.label_ids]
        self.sums_log_probabilities = any(len(ids) > 1 for ids in self.label_ids)
        self.window -= max(map(len, self.label_ids)) - 1
        self.readers = Readers(model, self.tokenizer, self.window)
        if (
            not self.readers.plain.optimisations >= {probing.BATCHING, probing.PADDING}
            and not self.readers.shares_prefixes
        ):
            self._limit_passes(frozenset())
        ids = self.tokenizer(probing.PROBE_TEXT, verbose=False)["input_ids"][: min(8, self.window)]
        with probing.refusing_failures(model):
            self._check_replacements(ids, lambda rows: _logits(self.readers.plain, rows, [(0, len(ids) - 1)]))

    def in_passes(self, rows: Sequence[Row], limit: BatchLimit, run: Pass[R]) -> list[tuple[list[int], R]]:
        def through(reader: Reader, numbers: list[int]) -> tuple[list[int], R]:
            return numbers, run(partial(self._forward, reader), numbers)

        # The prefix tree leaves out hidden tokens, so a row whose last token is hidden takes the plain path.
        longest_label = max(map(len, self.label_ids))
        shared = {
            i: _with_gaps(row)
            for i, row in enumerate(rows)
            if row.attention[-1] and self.readers.shares_rows_of(len(row.ids) + longest_label)
        }
        alone = sorted(set(range(len(rows))) - shared.keys(), key=lambda i: len(rows[i].ids))
        copies = len(self.labels) if self.sums_log_probabilities else 1
        lengths = [copies * len(rows[i].ids) for i in alone]
        passes = in_passes(partial(through, self.readers.plain), alone, lengths, limit, True)

        order = sorted(shared, key=shared.__getitem__)
        tails = sum(len(ids) - 1 for ids in self.label_ids)
        pairs = zip([(), *(shared[i] for i in order)], (shared[i] for i in order), strict=False)
        new_tokens = [len(row) - common_prefix_length(before, row) + tails for before, row in pairs]
        return passes + in_passes(partial(through, self.readers.fastest(0)), order, new_tokens, limit, False)

    def plain_forward(self, rows: Sequence[Row]) -> torch.Tensor:
        untrimmed = self.readers.plain.optimisations - {probing.TRIMMING}
        return self._forward(PlainReader(self.model, untrimmed, use_cache=False), rows)

    def _forward(self, reader: Reader, rows: Sequence[Row]) -> torch.Tensor:
        ends = [len(row.ids) - 1 for row in rows]
        if not self.sums_log_probabilities:
            vocabulary = on_device([ids[0] for ids in self.label_ids], self.hardware.device)
            return _logits(reader, rows, list(enumerate(ends)), vocabulary)
        # Each row is continued once with each label's tokens.
        continued = [_continued(row, ids[:-1]) for row in rows for ids in self.label_ids]
        answers = [(end, ids) for end in ends for ids in self.label_ids]
        places = [(i, end + step) for i, (end, ids) in enumerate(answers) for step in range(len(ids))]
        wanted = on_device([id_ for _, ids in answers for id_ in ids], self.hardware.device)
        each = _logits(reader, continued, places).log_softmax(-1).gather(1, wanted.unsqueeze(1)).view(len(rows), -1)
        return torch.stack([part.sum(1) for part in each.split([len(ids) for ids in self.label_ids], dim=1)], dim=1)

    def _features(self, rows: Sequence[Row]) -> torch.Tensor:
        places = [(i, len(row.ids) - 1) for i, row in enumerate(rows)]
        forward = partial(_logits, self.readers.plain, places=places, vocabulary=on_device([0], self.hardware.device))
        return input_of(self.model.get_output_embeddings(), forward, rows)


def _logits(
    reader: Reader, rows: Sequence[Row], places: list[TokenIndex], vocabulary: torch.Tensor | None = None
) -> torch.Tensor:
    if not isinstance(reader, PrefixTree):
        ids, attention, _ = zip(*rows, strict=True)
        return reader.logits(ids, places, vocabulary, attention)
    found = reader.logits([_with_gaps(row) for row in rows], places, vocabulary)
    last = rows[-1].ids  # in the next pass a patch's id stands for another vector
    reader.keep_last_row(next((i for i, id_ in enumerate(last) if id_ <= FIRST_PATCH), len(last)))
    return found


def _with_gaps(row: Row) -> tuple[int, ...]:
    if all(row.attention):
        return row.ids
    return tuple(id_ if seen else GAP for id_, seen in zip(row.ids, row.attention, strict=True))


def _continued(row: Row, ids: Sequence[int]) -> Row:
    return Row((*row.ids, *ids), row.attention + (1,) * len(ids), row.types + (0,) * len(ids))


class Scored(NamedTuple):
    """A row up to the last token whose likelihood is wanted."""

    ids: tuple[int, ...]
    attention: tuple[int, ...]
    positions: tuple[int, ...]


@torch.no_grad()
def mean_nll(predictor: CausalPredictor, texts: Sequence[tuple[Row, Sequence[int]]]) -> list[float | None]:
    """Return each row's mean negative log-likelihood at the given positions, or None where none can be scored."""
    wanted = [_scored(row, positions) for row, positions in texts]
    limit = predictor.hardware.batch_limit("forward")
    limit = replace(limit, tokens=min(limit.tokens, MOST_LOGITS // len(predictor.tokenizer)))
    distinct = {one for one in wanted if one}
    # A hidden token is scored too, and the tree has no node for it.
    hiding = sorted((one for one in distinct if not all(one.attention)), key=lambda one: (len(one.ids), one))
    whole = sorted(distinct.difference(hiding))
    with predictor.feeder.feeding():
        longest = max((len(one.ids) for one in whole), default=0)
        plain, fastest = (
            partial(_losses, one) for one in (predictor.readers.plain, predictor.readers.fastest(longest))
        )
        passes = in_passes(plain, hiding, [len(one.ids) for one in hiding], limit, pads=True)
        passes += in_passes(fastest, whole, [len(one.positions) for one in whole], limit, pads=False)
    found = dict(zip(hiding + whole, torch.cat(passes).tolist() if passes else [], strict=True))
    return [found[one] if one else None for one in wanted]


def _scored(row: Row, positions: Sequence[int]) -> Scored | None:
    """Leave out stand-in embeddings, which are not in the vocabulary, and the first visible token."""
    first_seen = row.attention.index(1) if 1 in row.attention else len(row.ids)
    own = tuple(sorted(i for i in positions if i > first_seen and row.ids[i] >= 0))
    return Scored(row.ids[: own[-1] + 1], row.attention[: own[-1] + 1], own) if own else None


def _losses(reader: Reader, batch: list[Scored]) -> torch.Tensor:
    rows = [one.ids[:-1] for one in batch]
    places = [(number, position - 1) for number, one in enumerate(batch) for position in one.positions]
    if isinstance(reader, PrefixTree):
        logits = reader.logits(rows, places)
        reader.keep_last_row(len(rows[-1]))
    else:
        logits = reader.logits(rows, places, attention=[one.attention[:-1] for one in batch])
    targets = on_device([one.ids[position] for one in batch for position in one.positions], logits.device)
    losses = F.cross_entropy(logits, targets, reduction="none")
    return torch.stack([part.mean() for part in losses.split([len(one.positions) for one in batch])])
