"""Replacing a selection of units, and what came of it."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cfbench.predictors.predictions import Prediction, probability_of
from cfbench.text import Fields, keeps_unselected, splice


class Selection(NamedTuple):
    prediction: Prediction
    units: tuple[int, ...]
    strategy: str
    is_placebo: bool = False  # the editor is steered toward the target
    wants_nll: bool = False

    @property
    def name(self) -> tuple[object, ...]:
        return self.prediction.example.id, *self[1:]

    @property
    def keep(self) -> list[bool]:
        gone = set(self.units)
        return [i not in gone for i in range(len(self.prediction.encoded.units))]

    @property
    def text_tokens(self) -> list[int]:
        """Where the text's tokens are in the row that a token strategy makes."""
        encoded = self.prediction.encoded
        if self.strategy != "erase":
            return encoded.text_tokens
        gone = sorted(position for unit in self.units for position in encoded.unit_tokens[unit])
        return [position - bisect_left(gone, position) for position in sorted(set(encoded.text_tokens) - set(gone))]


class Outcome(NamedTuple):
    fields: Fields
    margin: float | None
    probability: float | None
    kept_unselected: bool
    unchanged: bool
    nll: float | None


def outcome(selection: Selection, fields: Fields, scores: Sequence[float], is_edit: bool, nll: float | None) -> Outcome:
    """`scores` is empty where the predictor could not take the edit."""
    _, encoded, target, foil, _ = selection.prediction
    kept = not is_edit or keeps_unselected(encoded.fields, fields, [encoded.units[i] for i in selection.units])
    unchanged = is_edit and fields == encoded.fields
    if not (scores and all(map(math.isfinite, scores))):
        return Outcome(fields, None, None, kept, unchanged, nll)
    return Outcome(fields, scores[target] - scores[foil], probability_of(target, scores), kept, unchanged, nll)


def shown_fields(selection: Selection, spellings: Mapping[str, str]) -> Fields:
    """What a token strategy did, for people to read. The model gets ids, never this text."""
    encoded = selection.prediction.encoded
    if selection.strategy == "att-zero":
        return encoded.fields
    shown = {}
    for field, text in encoded.fields.items():
        own = [i for i in selection.units if encoded.units[i].field == field]
        spans = [(encoded.units[i].start, encoded.units[i].end) for i in own]
        shown[field] = splice(
            text, spans, [spellings.get(selection.strategy, "") * len(encoded.unit_tokens[i]) for i in own]
        )
    return shown
