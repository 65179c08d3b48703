"""The predictor's answers on the sample: target and foil, and how good those answers are."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cfbench.console import note, warn
from cfbench.errors import UserError
from cfbench.predictors.base import Predictor
from cfbench.predictors.encoding import Encoded
from cfbench.text import Example

ONE_SIDED_Z = 1.645  # 95%
LOPSIDED_SHARE = 0.9


@dataclass(frozen=True)
class Prediction:
    example: Example
    encoded: Encoded
    target: int
    foil: int
    margin: float


def predict(predictor: Predictor, examples: Iterable[Example], limit: int) -> tuple[list[Prediction], Counter[str]]:
    """The first `limit` examples that the predictor can take, and those passed over on the way, by reason."""
    taken: list[tuple[Example, Encoded]] = []
    excluded: Counter[str] = Counter()
    for example in examples:
        if len(taken) == limit:
            break
        encoded = predictor.encode(example.fields)
        if len(encoded.row.ids) > predictor.window:
            excluded[f"longer than the model's window of {predictor.window} tokens"] += 1
        elif not encoded.units:
            excluded["nothing that the model's tokenizer reads"] += 1
        else:
            taken.append((example, encoded))
    predictions = []
    for (example, encoded), scores in zip(taken, predictor.scores([e.row for _, e in taken]), strict=True):
        if not np.isfinite(scores).all():
            raise UserError("The predictor's scores are not finite. Use --dtype float32, or check its weights.")
        target, foil = np.argsort(-scores, kind="stable")[:2].tolist()
        predictions.append(Prediction(example, encoded, target, foil, float(scores[target] - scores[foil])))
    return predictions, excluded


def report_quality(predictions: Sequence[Prediction], labels: Sequence[str]) -> None:
    n = len(predictions)
    gold, predicted = Counter(p.example.label for p in predictions), Counter(p.target for p in predictions)
    accuracy = sum(p.target == p.example.label for p in predictions) / n
    balance = ", ".join(f"{label} {predicted[i]} (gold {gold[i]})" for i, label in enumerate(labels))
    note(f"Accuracy {accuracy:.1%} on {n} examples. Predicted: {balance}.")
    majority = max(gold.values()) / n
    if accuracy <= majority + ONE_SIDED_Z * math.sqrt(majority * (1 - majority) / n):
        warn(
            f"The predictor is near chance: on {n} examples, {accuracy:.0%} can't be told from always answering the "
            f"commonest label ({majority:.0%}). Explanations of a guessing model say little; "
            "try more examples, another prompt or another model."
        )
    elif max(predicted.values()) > LOPSIDED_SHARE * n:
        warn("The predictor gives nearly every example the same label, so flips test one direction only.")
