"""The cache's keys. Each covers everything that decides its value, so that an entry never answers another question."""

from collections.abc import Iterable, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

from cfbench.attribution.choosing import ChosenMethod
from cfbench.config.profile import EditorSpec, GeneratorSpec, PredictorSpec
from cfbench.config.task import Task
from cfbench.core.digests import digest
from cfbench.core.text import Content, Example, Span, Texts, spans_in
from cfbench.data.examples import examples_digest
from cfbench.models.lexicon import LEXICON_VERSION
from cfbench.predictors.interface import Continuation
from cfbench.predictors.twins import TWIN_VERSION

# Raise these with any change to cfbench that gives other predictions and attributions, other edits, or other fills.
PREDICTING_VERSION = 4
EDITING_VERSION = 4
GENERATING_VERSION = 4
OOD_MODEL_VERSION = 1  # and this one with a change to the texts that --ood-model is given, or to how it scores them
# A key covers the whole of a model's settings, and so any new one, except these. They decide which files are loaded,
# and the files' revision stands for them.
FILE_SETTINGS = {"model", "adapter", "parameters", "training", "trained_on"}
# Likewise it covers the whole task, except what names it, picks and reads its examples, or is meant for editors.
NOT_FOR_THE_PREDICTOR = {
    *("task", "description", "tag", "metadata", "defaults", "profiles", "cues", "min_editor_words"),
    *("dataset_path", "dataset_name", "table", "training_split", "test_split", "sample_by", "max_words", "distractors"),
    *("doc_to_target", "evidence", "label_values", "unlabelled", "fields", "fixed_fields", "replace", "anonymise"),
    *("shortcut", "twin"),
}


def key(*parts: Any) -> str:
    return digest(*parts, length=32)


def arithmetic(device: str, dtype: str) -> dict[str, str]:
    """Describe what decides the numbers besides the model."""
    libraries = {name: version(name) for name in ("torch", "transformers", "tokenizers")}
    return {"device": device, "dtype": dtype} | libraries


def predictor_key(spec: PredictorSpec, revisions: list[str], task: Task, training: str, machine: dict[str, str]) -> str:
    """`revisions` stand for the model's and adapter's files, and `training` for the shots and calibration texts."""
    settings = spec.model_dump(exclude={*FILE_SETTINGS, "name"})
    prompts = task.model_dump(exclude=NOT_FOR_THE_PREDICTOR)
    return key(
        "predictor", PREDICTING_VERSION, settings, revisions, prompts, [*task.columns.items()], training, machine
    )


def twin_key(parent: str, source: str, seed: int) -> str:
    """`source` stands for the lexicon, or for the words that a suite has pinned."""
    return key("twin", TWIN_VERSION, parent, source, seed)


def lexicon_key(training: str) -> str:
    """`training` stands for the training examples."""
    return key("lexicon", LEXICON_VERSION, training, [version(name) for name in ("scikit-learn", "icu4py")])


def editor_key(spec: EditorSpec | GeneratorSpec, revision: str, cues: list[str], machine: dict[str, str]) -> str:
    settings = spec.model_dump(exclude=FILE_SETTINGS)
    if isinstance(spec, EditorSpec) and spec.steers:
        settings["offensive"] = None  # it changes only the edits that are made again, which have keys of their own
    return key(
        spec.role,
        EDITING_VERSION if isinstance(spec, EditorSpec) else GENERATING_VERSION,
        settings,
        revision,
        cues,
        machine,
    )


def ood_model_key(revision: str, machine: dict[str, str]) -> str:
    return key("ood model", OOD_MODEL_VERSION, revision, machine)


def shown_examples_name(examples: Sequence[Example]) -> str:
    """Stand for a predictor's shots and calibration texts. A shot shows its right answer, which its id leaves out."""
    answers = sorted((example.id, example.answers[0]) for example in examples if example.answers)
    return key(examples_digest(examples), answers) if answers else examples_digest(examples)


def example_name(example: str, units: Iterable[Span], unit: str, continuation: Continuation | None = None) -> str:
    """Return the example's id, with its units if they are not tokens: another version of ICU may find other words.

    The name covers the scored options or answer too. At a near tie, generating again can give another answer.
    """
    name = example if unit == "token" else key(example, [(one.field, one.start, one.end) for one in units])
    return key(name, continuation) if continuation else name


def prediction_key(predictor: str, content: Content) -> str:
    return key("prediction", predictor, content)


def attribution_key(predictor: str, example: str, method: ChosenMethod, seed: int, *resource: str) -> str:
    """`resource` is the key of what the method uses besides the predictor."""
    return key("attribution", predictor, example, method.identity, method.depends_on, libraries(), seed, *resource)


@cache
def libraries() -> list[str]:
    """The versions of those that the built-in methods compute with."""
    return [version(name) for name in ("numpy", "scikit-learn", "captum", "icu4py")]


def edit_key(editor: str, texts: Texts, selected: Iterable[Span], toward: int, away_from: int) -> str:
    spans = list(selected)
    return key("edit", editor, [(text, spans_in(field, spans)) for field, text in texts.items()], toward, away_from)


@cache
def _icu_version() -> str:
    """ICU's dictionaries decide what a word is in scripts without spaces."""
    return version("icu4py")


def replacements_key(editor: str, texts: Texts, units: Iterable[Span]) -> str:
    spans = [(one.field, one.start, one.end) for one in units]
    return key("replacements", editor, [*texts.items()], spans, _icu_version())


def text_scores_key(predictor: str, content: Content, continuation: Continuation | None = None) -> str:
    """Two examples can be edited into the same text, and yet have different answers."""
    return key("verdict", predictor, content, continuation)


def variant_scores_key(predictor: str, example: str, strategy: str, units: tuple[int, ...]) -> str:
    return key("verdict", predictor, example, strategy, units)
