"""What decides a trained model, and so is its key in the cache."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cfbench.config.profile import EditorSpec, GeneratorSpec, PredictorSpec, Training
from cfbench.config.task import Task
from cfbench.data.examples import examples_digest, word_count
from cfbench.digests import digest
from cfbench.editors.cues import cues_for
from cfbench.errors import UserError
from cfbench.models.files import equivalent_revisions, revision
from cfbench.models.revisions import split_revision
from cfbench.predictors.prompts import question_and_answer
from cfbench.predictors.source import resolve_source
from cfbench.shortcuts.planting import made_up_words
from cfbench.storage import trained_dir
from cfbench.text import Example

# Raise this with any change to the loop, the lessons or the editors' formats that would train another model.
PROCEDURE_VERSION = 1
NAMED_WHERE_SET = ("freeze_embeddings", "early_stopping")  # so that a recipe without them keeps its key


@dataclass(frozen=True)
class Course:
    """A model to train, with all that it takes."""

    name: str
    spec: EditorSpec | GeneratorSpec | PredictorSpec
    training: Training
    examples: list[Example]
    recipe: dict[str, Any]

    @property
    def stored_recipe(self) -> dict[str, Any]:
        """The recipe as it is filed: the same whether its revision was asked for by name or was the latest."""
        return self.recipe | {"model": split_revision(self.recipe["model"])[0]}

    @property
    def folder(self) -> Path:
        return trained_dir() / f"{self.name}-{digest(self.stored_recipe)}"

    @property
    def checkpoint(self) -> Path:
        return self.folder.with_suffix(".checkpoint")


def as_cached(course: Course) -> Course:
    """The course under the revision that the cache has it for, trained or begun, among those with the same files."""
    if Path(course.recipe["model"]).is_dir():
        return course
    revisions = equivalent_revisions(course.recipe["model"])
    variants = [replace(course, recipe=course.recipe | {"revision": one}) for one in revisions]
    trained = [one for one in variants if one.folder.is_dir()]
    return next(iter(trained or [one for one in variants if one.checkpoint.exists()]), course)


def step_count(training: Training, examples: int) -> int:
    return training.steps or (training.epochs or 1) * math.ceil(examples / training.batch_size)


def editor_course(spec: EditorSpec | GeneratorSpec, task: Task, examples: list[Example], dtype: str) -> Course:
    assert spec.training is not None
    if spec.kind != "mlm":
        _require_labels(examples, f"A {spec.kind} {spec.role}")
    examples = [example for example in examples if word_count(example.fields) >= task.min_editor_words]
    if not examples:
        raise UserError(f"No training text of '{task.task}' has {task.min_editor_words} words. Lower min_editor_words.")
    recipe = _recipe(spec.model, spec.training, task, examples, dtype) | {"kind": spec.kind, "window": spec.window}
    if links := cues_for(spec, task).between:
        recipe["between"] = links
    return Course(f"{spec.kind}-{spec.role}", spec, spec.training, examples, recipe)


def predictor_course(spec: PredictorSpec, task: Task, examples: list[Example], dtype: str) -> Course:
    assert spec.training is not None
    source = resolve_source(spec)
    _require_labels(examples, "A predictor")
    if source.adapter:
        raise UserError(f"{source.adapter} is an adapter. Fine-tune from a whole model, such as {source.model}.")
    # An adapter stores its model's name, which must still lead there from another working directory.
    base = str(Path(source.model).resolve()) if Path(source.model).is_dir() else source.model
    recipe = _recipe(base, spec.training, task, examples, dtype) | {"family": source.family}
    if source.family == "causal":
        recipe |= {"prompt_style": source.prompt, "prompt": list(question_and_answer(task, source.prompt))}
    return Course("predictor", spec, spec.training, examples, recipe)


def _require_labels(examples: list[Example], learner: str) -> None:
    if any(example.label is None for example in examples):
        raise UserError(
            f"{learner} learns from labels, and these rows have none. Add them, or use one that is not trained."
        )


def _recipe(model: str, training: Training, task: Task, examples: list[Example], dtype: str) -> dict[str, Any]:
    return {
        "procedure": PROCEDURE_VERSION,
        "model": model,
        "revision": revision(model),
        "training": training.model_dump(exclude={key for key in NAMED_WHERE_SET if not getattr(training, key)}),
        "precision": "bfloat16" if dtype == "bfloat16" else "float32",
        "labels": task.labels,
        "examples": examples_digest(examples),
    } | ({"new_words": made_up_words(task)} if task.shortcut else {})
