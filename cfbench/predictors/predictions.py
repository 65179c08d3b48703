"""The predictor's answers on the sample: target and foil, and how good those answers are."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cfbench.console import note, warn
from cfbench.errors import UserError
from cfbench.predictors.base import Predictor
from cfbench.predictors.encoding import Encoded, Row
from cfbench.predictors.segments import with_units
from cfbench.results.metrics import macro_f1
from cfbench.text import Example, Unit

ONE_SIDED_Z = 1.645  # 95%
LOPSIDED_SHARE = 0.9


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


def first_look(predictor: Predictor, examples: Sequence[Example]) -> list[dict[str, Any]]:
    """For each example, as plain data: its tokens, units and label scores, or why the predictor can't take it."""
    looks: list[dict[str, Any]] = []
    for encoded in (predictor.encode(example.fields) for example in examples):
        if len(encoded.row.ids) > predictor.window:
            looks.append({"excluded": f"longer than the model's window of {predictor.window} tokens"})
        elif not encoded.units:
            looks.append({"excluded": "nothing that the model's tokenizer reads"})
        else:
            units = [(unit.field, unit.start, unit.end) for unit in encoded.units]
            looks.append({"prompt": encoded.prompt, "row": encoded.row, "units": units, "tokens": encoded.unit_tokens})
    taken = [look for look in looks if "row" in look]
    scores = predictor.scores([look["row"] for look in taken])
    if not np.isfinite(scores).all():
        raise UserError("The predictor's scores are not finite. Use --dtype float32, or check its weights.")
    for look, own in zip(taken, scores.tolist(), strict=True):
        look["scores"] = own
    return looks


def read_look(example: Example, look: dict[str, Any], unit: str = "token") -> Prediction | str:
    """The prediction, or the reason why there is none."""
    if "excluded" in look:
        return look["excluded"]
    units = [Unit(field, start, end, example.fields[field][start:end]) for field, start, end in look["units"]]
    encoded = Encoded(example.fields, look["prompt"], Row(*map(tuple, look["row"])), units, look["tokens"])
    scores = look["scores"]
    target, foil = sorted(range(len(scores)), key=lambda label: -scores[label])[:2]
    return Prediction(example, with_units(encoded, unit), target, foil, scores)


def report_quality(predictions: Sequence[Prediction], labels: Sequence[str]) -> None:
    n = len(predictions)
    gold, predicted = Counter(p.example.label for p in predictions), Counter(p.target for p in predictions)
    accuracy = sum(p.target == p.example.label for p in predictions) / n
    balance = ", ".join(f"{label} {predicted[i]} (gold {gold[i]})" for i, label in enumerate(labels))
    f1 = macro_f1([p.example.label for p in predictions], [p.target for p in predictions])
    note(f"Accuracy {accuracy:.1%} on {n} examples, macro F1 {f1:.2f}. Predicted: {balance}.")
    majority = max(gold.values()) / n
    # Where one label dominates, a good predictor may hardly beat it in accuracy, but does on the rarer labels.
    recall = sum(1 / gold[p.target] for p in predictions if p.target == p.example.label) / len(gold)
    recall_error = math.sqrt(sum((len(gold) - 1) / count for count in gold.values())) / len(gold) ** 2
    if (
        accuracy <= majority + ONE_SIDED_Z * math.sqrt(majority * (1 - majority) / n)
        and recall <= 1 / len(gold) + ONE_SIDED_Z * recall_error
    ):
        warn(
            f"The predictor is near chance: on {n} examples, {accuracy:.0%} can't be told from always answering the "
            f"commonest label ({majority:.0%}). Explanations of a guessing model say little; "
            "try more examples, another prompt or another model."
        )
    elif max(predicted.values()) > LOPSIDED_SHARE * n:
        warn("The predictor gives nearly every example the same label, so flips test one direction only.")
