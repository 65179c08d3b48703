"""Training texts that lend their tokens to IME's samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from cfbench.attribution.item import Item
from cfbench.core.text import Fields
from cfbench.models.batching import padded
from cfbench.predictors.base import Predictor
from cfbench.predictors.encoding import Encoded, Row


class Donors:
    """A token's place is its number within its field. Past its own end a donor has the pad token."""

    def __init__(self, predictor: Predictor, texts: Sequence[Fields]) -> None:
        self._pad = predictor.feeder.stand_ins["pad"].id
        by_field: list[dict[str, list[int]]] = []
        for encoded in map(predictor.encode, texts):
            by_field.append({field: [] for field in encoded.fields})
            for _, field, _, position in _text_tokens(encoded):
                by_field[-1][field].append(encoded.row.ids[position])
        self._lengths = {field: np.array([len(own[field]) for own in by_field]) for field in by_field[0]}
        self._ids = {field: padded([own[field] for own in by_field], self._pad) for field in by_field[0]}

    def lend(self, item: Item, subjects: np.ndarray, masks: np.ndarray) -> list[list[Row]]:
        """For each subject, a row for each of its masks (subjects, masks, units) of the units to take from a donor.

        A subject's rows share a donor, drawn among those with a real token at that unit's place, or else the longest.
        """
        encoded, tokens = item.encoded, list(_text_tokens(item.encoded))
        ends = {unit: (field, place + 1) for unit, field, place, _ in tokens}
        donors = np.zeros(len(subjects), dtype=int)
        for unit in np.unique(subjects).tolist():
            lengths = self._lengths[ends[unit][0]]
            able = np.flatnonzero(lengths >= min(ends[unit][1], lengths.max()))
            donors[subjects == unit] = item.rng.choice(able, (subjects == unit).sum())
        ids = np.tile(encoded.row.ids, (*masks.shape[:2], 1))
        for unit, field, place, position in tokens:
            lent = self._ids[field][donors, place, None] if place < self._ids[field].shape[1] else self._pad
            ids[..., position] = np.where(masks[..., unit], lent, ids[..., position])
        return [[encoded.row._replace(ids=tuple(row)) for row in rows] for rows in ids.tolist()]


def _text_tokens(encoded: Encoded) -> Iterator[tuple[int, str, int, int]]:
    """Each one's unit, field, place in that field and position in the row."""
    counts = dict.fromkeys(encoded.fields, 0)
    for number, (unit, positions) in enumerate(zip(encoded.units, encoded.unit_tokens, strict=True)):
        for position in positions:
            yield number, unit.field, counts[unit.field], position
            counts[unit.field] += 1
