"""Trying a method on tiny models, for the faults that would spoil a real run."""

import traceback
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from cfbench.attribution.choosing import ChosenMethod
from cfbench.attribution.donors import Donors
from cfbench.attribution.generator import Generator
from cfbench.attribution.guard import changes, state_of
from cfbench.attribution.registry import Method
from cfbench.attribution.running import answers, make_items, seed_globally
from cfbench.config.task import Task, TaskIndex
from cfbench.core.errors import UserError, brief
from cfbench.core.text import Example
from cfbench.editors.formats import Cues, MaskedFormat
from cfbench.models.architectures import ENCODERS, KNOWN
from cfbench.models.hardware import choose_hardware
from cfbench.models.tiny import TEXTS, tiny_model
from cfbench.predictors.base import Predictor
from cfbench.predictors.classifier import ClassifierPredictor
from cfbench.predictors.loading import tiny_predictor
from cfbench.predictors.predictions import Prediction, predict_examples, read_prediction

# Of several lengths. One is a single unit, and in one a character takes several tokens.
TRIAL_TEXTS = ("The film is a story of the film", "film", "A 😀 film.", "the story is good")
TOLERANCE = 2e-3  # of the largest score: batches differ in their rounding


class MethodFault(Exception):
    pass


def check_method(chosen: ChosenMethod) -> list[str]:
    """Returns the architectures that it was tried on."""
    if not (trials := list(_trials(chosen.method))):
        raise UserError(f"There is no tiny model of {chosen.label}'s architectures. Try it with 'cfbench explain'.")
    for architecture, family in trials:
        try:
            _check_on(chosen, tiny_predictor(architecture, family, _demo(), choose_hardware("cpu")))
        except MethodFault as fault:
            raise UserError(
                f"{chosen.method.file}: on a tiny {architecture} {family} model, {chosen.label} {fault}"
            ) from fault
    return [architecture for architecture, _ in trials]


def _trials(method: Method) -> Iterator[tuple[str, str]]:
    known = [name for name in KNOWN if name in (method.architectures or KNOWN)]
    decoders, encoders = ([name for name in known if (name in ENCODERS) == side] for side in (False, True))
    if "causal" in method.predictors and decoders:
        yield decoders[0], "causal"
    if "classifier" in method.predictors and known:
        yield (encoders or decoders)[0], "classifier"


@cache
def _demo() -> Task:
    return TaskIndex().load(["demo"])[0]


def _check_on(chosen: ChosenMethod, predictor: Predictor) -> None:
    examples = [Example({"text": text}) for text in TRIAL_TEXTS]
    looks = map(read_prediction, examples, predict_examples(predictor, examples))
    predictions = [look for look in looks if isinstance(look, Prediction)]
    resources = {chosen.resource or "": _resource(chosen, predictor)}
    before = state_of(predictor)

    def scores(some: Sequence[Prediction], together: bool, predictor: Predictor = predictor) -> list[list[float]]:
        parts = [some] if together and chosen.method.batched else [[one] for one in some]
        return [found for part in parts for found in _scores(chosen, part, predictor, resources)]

    first = scores(predictions, together=True)
    if changed := changes(before, predictor):
        raise MethodFault(f"leaves the model changed ({changed}). Undo every change, in a 'with' block or a 'finally'.")
    if not _agree(first, scores(predictions, together=True)):
        raise MethodFault("gives other scores the second time. Draw from item.rng, and keep nothing from call to call.")
    if not _agree(first, scores(predictions[::-1], together=False)[::-1]):
        raise MethodFault(
            "gives other scores in another batch or order. Use each item's own rng, and its own data alone."
        )
    if isinstance(predictor, ClassifierPredictor) and not _agree(
        first, scores(predictions, True, _permuted(predictor))
    ):
        raise MethodFault(
            "gives other scores where the model's outputs are in another order than the task's labels. "
            "Take label scores from item.forward() or item.scores(), and not from the model's own logits."
        )


def _permuted(predictor: ClassifierPredictor) -> ClassifierPredictor:
    """The same classifier, with its outputs in reverse order."""
    other = tiny_predictor(predictor.model.config.model_type, "classifier", _demo(), predictor.hardware)
    assert isinstance(other, ClassifierPredictor)
    for weights in other.last_layer.parameters():
        weights.copy_(weights.flip(0))
    config = other.model.config
    config.id2label = dict(enumerate(predictor.labels[::-1]))
    config.label2id = {label: output for output, label in config.id2label.items()}
    return ClassifierPredictor(other.model, other.tokenizer, predictor.labels, predictor.hardware)


def _resource(chosen: ChosenMethod, predictor: Predictor) -> Donors | Generator | None:
    if not chosen.generator:
        return Donors(predictor, [{"text": text} for text in TEXTS[:20]]) if chosen.resource else None
    model, tokenizer = tiny_model("distilbert", "masked")
    return Generator(model, MaskedFormat(model, tokenizer, Cues([""]), 128), predictor.hardware)


def _scores(
    chosen: ChosenMethod, part: Sequence[Prediction], predictor: Predictor, resources: dict[str, Any]
) -> list[Any]:
    items = make_items(part, chosen, predictor, 0, resources, {})
    seed_globally(0, items[0].id)
    try:
        found = answers(chosen, items)
    except (Exception, SystemExit) as error:
        frames = [one for one in traceback.extract_tb(error.__traceback__) if Path(one.filename) == chosen.method.file]
        line = f" in line {frames[-1].lineno}" if frames else ""
        raise MethodFault(f"fails{line} ({brief(error)}). Correct that, or declare its 'predictors'.") from error
    for item, (_, problem) in zip(items, found, strict=True):
        if problem:
            raise MethodFault(
                f"fails on {item.fields['text']!r}: {problem}. Return one finite number for each of item.units."
            )
    return [scores for scores, _ in found]


def _agree(first: list[list[float]], second: list[list[float]]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(np.allclose(one, other, rtol=0, atol=1e-6 + TOLERANCE * np.abs(one).max()) for one, other in pairs)
