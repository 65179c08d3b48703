"""The predictor's decision on each example, and the form in which the cache stores it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cfbench.core.errors import UserError
from cfbench.core.text import Example, Unit
from cfbench.predictors.encoding import with_units
from cfbench.predictors.interface import Encoded, Predictor, Row, Texts


class Prediction(NamedTuple):
    """The decision that is explained: the target rather than the foil.

    The search and the records read scores only through this class, and take the labels' names from it and not from
    the task. So another kind of decision, or labels that differ from example to example, belongs here.
    """

    example: Example
    encoded: Encoded
    target: int  # the position of the highest score
    foil: int  # and of the second highest
    scores: Sequence[float]
    labels: Sequence[str] = ()  # a name for each score

    @property
    def margin(self) -> float:
        return self.margin_of(self.scores)

    @property
    def probability(self) -> float:
        return self.probability_of(self.scores)

    def margin_of(self, scores: Sequence[float]) -> float:
        """Return how far the target leads under these scores. Below zero, the decision has flipped."""
        return scores[self.target] - scores[self.foil]

    def probability_of(self, scores: Sequence[float]) -> float:
        """Return the target's probability among the labels under these scores."""
        highest = max(scores)
        return math.exp(scores[self.target] - highest) / math.fsum(math.exp(score - highest) for score in scores)


def predict_examples(predictor: Predictor, examples: Sequence[Example]) -> list[dict[str, Any]]:
    """Return, as plain data, each example's input, units and scores, or the reason why the predictor can't take it."""
    answers: list[dict[str, Any]] = []
    rows = {}
    for number, example in enumerate(examples):
        encoded = predictor.prepare(example.fields)
        if encoded.size > predictor.window:
            answers.append({"excluded": f"longer than the model's window of {predictor.window} tokens"})
        elif not encoded.units:
            answers.append({"excluded": "nothing that the model's tokenizer reads"})
        else:
            answers.append(_as_stored(example, encoded))
            rows[number] = encoded.row
    scores = predictor.scores(list(rows.values()))
    if not np.isfinite(scores).all():
        raise UserError("The predictor's scores are not finite. Use --dtype float32, or check its weights.")
    for number, row_scores in zip(rows, scores.tolist(), strict=True):
        answers[number]["scores"] = row_scores
    return answers


def _as_stored(example: Example, encoded: Encoded) -> dict[str, Any]:
    stored = {
        "prompt": encoded.prompt,
        "row": encoded.row if isinstance(encoded.row, Row) else None,
        "units": [(unit.field, unit.start, unit.end) for unit in encoded.units],
        "tokens": encoded.unit_tokens,
    }
    return stored if encoded.fields == example.fields else stored | {"cut": encoded.fields}


def read_prediction(
    example: Example, stored: dict[str, Any], unit: str = "token", labels: Sequence[str] = ()
) -> Prediction | str:
    """Turn an answer of `predict_examples` into a prediction, or into the reason why there is none."""
    if "excluded" in stored:
        return stored["excluded"]
    fields, scores = stored.get("cut", example.fields), stored["scores"]
    row = Row(*map(tuple, stored["row"])) if stored["row"] else Texts(tuple(fields.values()))
    units = [Unit(field, start, end, fields[field][start:end]) for field, start, end in stored["units"]]
    encoded = with_units(Encoded(fields, stored["prompt"], row, units, stored["tokens"]), unit)
    target, foil = sorted(range(len(scores)), key=lambda label: -scores[label])[:2]
    return Prediction(example, encoded, target, foil, scores, labels)
