"""The method checks of `cfbench validate`, which look on tiny models for faults that would spoil a real run."""

import traceback
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from cfbench.attribution.choosing import LEXICON, ChosenMethod, chosen_method
from cfbench.attribution.donors import Donors
from cfbench.attribution.generator import Generator
from cfbench.attribution.guard import changes, state_of
from cfbench.attribution.other_models import OtherModel
from cfbench.attribution.registry import Method, find_methods
from cfbench.attribution.running import call_method, make_items, seed_globally
from cfbench.config.task import Task, TaskIndex
from cfbench.core.errors import UserError, brief
from cfbench.core.text import Example
from cfbench.data.examples import training_examples
from cfbench.editors.formats import Cues, MaskedFormat
from cfbench.models.architectures import ENCODERS, KNOWN
from cfbench.models.hardware import choose_hardware
from cfbench.models.lexicon import fit_lexicon
from cfbench.models.tiny import TEXTS, tiny_model
from cfbench.predictors.base import TransformerPredictor
from cfbench.predictors.classifier import ClassifierPredictor
from cfbench.predictors.loading import tiny_predictor
from cfbench.predictors.predictions import Prediction, predict_examples, read_prediction

# The texts differ in length. One is a single unit, and one has a character that takes several tokens.
TRIAL_TEXTS = ("The film is a story of the film", "film", "A 😀 film.", "the story is good")
TOLERANCE = 2e-3  # relative to the largest score, because rounding differs between batches


class MethodFault(Exception):
    """A failed check. The message continues a sentence that starts with the method's name."""


def check_method(chosen: ChosenMethod) -> list[str]:
    """Run all checks, and return the architectures that they ran on. A failed check raises a `UserError`."""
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
    """Yield an architecture and a family for each kind of model that the method says it can explain."""
    known = [name for name in KNOWN if name in (method.architectures or KNOWN)]
    decoders = [name for name in known if name not in ENCODERS]
    encoders = [name for name in known if name in ENCODERS]
    if "causal" in method.predictors and decoders:
        yield decoders[0], "causal"
    if "classifier" in method.predictors and known:
        yield (encoders or decoders)[0], "classifier"


@cache
def _demo() -> Task:
    return TaskIndex().load(["demo"])[0]


def _check_on(chosen: ChosenMethod, predictor: TransformerPredictor) -> None:
    """Check that the method leaves the model unchanged, and depends on neither repetition, batch nor label order."""
    examples = [Example({"text": text}) for text in TRIAL_TEXTS]
    outcomes = map(read_prediction, examples, predict_examples(predictor, examples))
    predictions = [outcome for outcome in outcomes if isinstance(outcome, Prediction)]
    resources = {chosen.resource or "": _resource(chosen, predictor)}
    before = state_of(predictor)

    def scores(
        some: Sequence[Prediction], together: bool, predictor: TransformerPredictor = predictor
    ) -> list[list[float]]:
        parts = [some] if together and chosen.method.batched else [[prediction] for prediction in some]
        return [values for part in parts for values in _scores(chosen, part, predictor, resources)]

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
        first, scores(predictions, True, _with_reversed_outputs(predictor))
    ):
        raise MethodFault(
            "gives other scores where the model's outputs are in another order than the task's labels. "
            "Take label scores from item.forward() or item.scores(), and not from the model's own logits."
        )


def _with_reversed_outputs(predictor: ClassifierPredictor) -> ClassifierPredictor:
    """Build the same classifier with its outputs in reverse order."""
    other = tiny_predictor(predictor.model.config.model_type, "classifier", _demo(), predictor.hardware)
    assert isinstance(other, ClassifierPredictor)
    for weights in other.last_layer.parameters():
        weights.copy_(weights.flip(0))
    config = other.model.config
    config.id2label = dict(enumerate(predictor.labels[::-1]))
    config.label2id = {label: output for output, label in config.id2label.items()}
    return ClassifierPredictor(other.model, other.tokenizer, predictor.labels, predictor.hardware)


def _resource(chosen: ChosenMethod, predictor: TransformerPredictor) -> Any:
    if chosen.resource == LEXICON:
        return fit_lexicon(training_examples(_demo()), len(predictor.labels))
    if chosen.method.uses in ("other_model", "parent"):
        other = OtherModel(tiny_predictor("bert", "classifier", _demo(), predictor.hardware), "token", 0)
        return other.explained_by(chosen_method("gradinp", find_methods()["gradinp"], {}))
    if not chosen.generator:
        return Donors(predictor, [{"text": text} for text in TEXTS[:20]]) if chosen.resource else None
    model, tokenizer = tiny_model("distilbert", "masked")
    return Generator(model, MaskedFormat(model, tokenizer, Cues([""]), 128), predictor.hardware)


def _scores(
    chosen: ChosenMethod, part: Sequence[Prediction], predictor: TransformerPredictor, resources: dict[str, Any]
) -> list[Any]:
    items = make_items(part, chosen, predictor, 0, resources, {})
    seed_globally(0, items[0].id)
    try:
        outcomes = call_method(chosen, items)
    except (Exception, SystemExit) as error:
        stack = traceback.extract_tb(error.__traceback__)
        frames = [frame for frame in stack if Path(frame.filename) == chosen.method.file]
        line = f" in line {frames[-1].lineno}" if frames else ""
        raise MethodFault(f"fails{line} ({brief(error)}). Correct that, or declare its 'predictors'.") from error
    for item, (_, problem) in zip(items, outcomes, strict=True):
        if problem:
            raise MethodFault(
                f"fails on {item.fields['text']!r}: {problem}. Return one finite number for each of item.units."
            )
    return [scores for scores, _ in outcomes]


def _agree(first: list[list[float]], second: list[list[float]]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(np.allclose(one, other, rtol=0, atol=1e-6 + TOLERANCE * np.abs(one).max()) for one, other in pairs)
