"""The two kinds of strategy: one works on the predictor's tokens, the other has an editor rewrite the text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cfbench.editors.base import Editor, EditRequest
from cfbench.predictors.base import Predictor
from cfbench.predictors.encoding import Row
from cfbench.predictors.predictions import Prediction
from cfbench.text import Fields, keeps_unselected, splice


class Selection(NamedTuple):
    prediction: Prediction
    units: tuple[int, ...]


class Replacement(NamedTuple):
    fields: Fields
    row: Row
    kept_unselected: bool = True


@dataclass
class TokenStrategy:
    name: str
    predictor: Predictor

    @property
    def identity(self) -> dict[str, Any]:
        stand_in = self.predictor.feeder.stand_ins.get(self.name)
        return {"kind": self.name} | ({"stand_in": stand_in.rule} if stand_in else {})

    def replace(self, selections: Sequence[Selection]) -> list[Replacement]:
        replacements = []
        for prediction, selected in selections:
            encoded = prediction.encoded
            row = self.predictor.variant(encoded, [i not in selected for i in range(len(encoded.units))], self.name)
            replacements.append(Replacement(self._shown(prediction, selected), row))
        return replacements

    def _shown(self, prediction: Prediction, selected: tuple[int, ...]) -> Fields:
        """For people to read. The model gets ids, never this text."""
        encoded = prediction.encoded
        if self.name == "att-zero":
            return encoded.fields
        stand_in = self.predictor.feeder.stand_ins.get(self.name)
        shown = {}
        for field, text in encoded.fields.items():
            own = [i for i in selected if encoded.units[i].field == field]
            spans = [(encoded.units[i].start, encoded.units[i].end) for i in own]
            fills = [stand_in.spelling * len(encoded.unit_tokens[i]) if stand_in else "" for i in own]
            shown[field] = splice(text, spans, fills)
        return shown


@dataclass
class EditorStrategy:
    editor: Editor
    predictor: Predictor

    @property
    def identity(self) -> dict[str, Any]:
        return self.editor.identity

    def replace(self, selections: Sequence[Selection]) -> list[Replacement]:
        requests = [
            EditRequest(p.encoded.fields, [p.encoded.units[i] for i in selected], toward=p.foil, away_from=p.target)
            for p, selected in selections
        ]
        return [
            Replacement(edit, self.predictor.encode(edit).row, keeps_unselected(request.fields, edit, request.selected))
            for request, edit in zip(requests, self.editor.edit(requests), strict=True)
        ]


Strategy = TokenStrategy | EditorStrategy
