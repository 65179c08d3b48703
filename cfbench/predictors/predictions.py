"""The predictor's answers on the sample: target and foil, and how good those answers are."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cfbench.core.errors import UserError
from cfbench.core.text import Example, Unit
from cfbench.predictors.base import Predictor
from cfbench.predictors.encoding import Encoded, Row, with_units


class Prediction(NamedTuple):
    example: Example
    encoded: Encoded
    target: int
    foil: int
    scores: Sequence[float]  # of the labels

    @property
    def margin(self) -> float:
        return self.scores[self.target] - self.scores[self.foil]

    @property
    def probability(self) -> float:
        return probability_of(self.target, self.scores)


def probability_of(label: int, scores: Sequence[float]) -> float:
    highest = max(scores)
    return math.exp(scores[label] - highest) / math.fsum(math.exp(score - highest) for score in scores)


def predict_examples(predictor: Predictor, examples: Sequence[Example]) -> list[dict[str, Any]]:
    """For each example, as plain data: its tokens, units and label scores, or why the predictor can't take it."""
    looks: list[dict[str, Any]] = []
    for fields in (example.fields for example in examples):
        encoded = predictor.as_taken(fields)
        if len(encoded.row.ids) > predictor.window:
            looks.append({"excluded": f"longer than the model's window of {predictor.window} tokens"})
        elif not encoded.units:
            looks.append({"excluded": "nothing that the model's tokenizer reads"})
        else:
            units = [(unit.field, unit.start, unit.end) for unit in encoded.units]
            looks.append({"prompt": encoded.prompt, "row": encoded.row, "units": units, "tokens": encoded.unit_tokens})
            looks[-1] |= {"cut": encoded.fields} if encoded.fields != fields else {}
    taken = [look for look in looks if "row" in look]
    scores = predictor.scores([look["row"] for look in taken])
    if not np.isfinite(scores).all():
        raise UserError("The predictor's scores are not finite. Use --dtype float32, or check its weights.")
    for look, own in zip(taken, scores.tolist(), strict=True):
        look["scores"] = own
    return looks


def read_prediction(example: Example, look: dict[str, Any], unit: str = "token") -> Prediction | str:
    """The prediction, or the reason why there is none."""
    if "excluded" in look:
        return look["excluded"]
    fields = look.get("cut", example.fields)
    units = [Unit(field, start, end, fields[field][start:end]) for field, start, end in look["units"]]
    encoded = Encoded(fields, look["prompt"], Row(*map(tuple, look["row"])), units, look["tokens"])
    scores = look["scores"]
    target, foil = sorted(range(len(scores)), key=lambda label: -scores[label])[:2]
    return Prediction(example, with_units(encoded, unit), target, foil, scores)
