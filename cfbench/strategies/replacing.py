"""Replacing a selection of units, and what came of it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cfbench.predictors.predictions import Prediction
from cfbench.text import Fields, keeps_unselected, splice


class Selection(NamedTuple):
    prediction: Prediction
    units: tuple[int, ...]
    strategy: str

    @property
    def keep(self) -> list[bool]:
        gone = set(self.units)
        return [i not in gone for i in range(len(self.prediction.encoded.units))]


class Outcome(NamedTuple):
    fields: Fields
    margin: float | None
    kept_unselected: bool


def outcome(selection: Selection, fields: Fields, scores: Sequence[float], is_edit: bool) -> Outcome:
    """`scores` is empty where the predictor could not take the edit."""
    _, encoded, target, foil, _ = selection.prediction
    lead = scores[target] - scores[foil] if scores else math.nan
    kept = not is_edit or keeps_unselected(encoded.fields, fields, [encoded.units[i] for i in selection.units])
    return Outcome(fields, lead if math.isfinite(lead) else None, kept)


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
