"""Trained models in the cache. Each is stored under a digest of the recipe that made it."""

import json
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cfbench.config.profile import EditorSpec, GeneratorSpec, PredictorSpec, Training
from cfbench.config.task import Task
from cfbench.core.console import note, warn
from cfbench.core.digests import digest
from cfbench.core.errors import UserError
from cfbench.core.files import OTHER_CACHE, ensure_writable, trained_dir, write_atomically
from cfbench.core.text import Example
from cfbench.data.examples import examples_digest
from cfbench.data.planting import made_up_words
from cfbench.models.files import (
    MANIFEST,
    MANIFEST_VERSION,
    equivalent_revisions,
    folder_digest,
    read_manifest,
    revision,
)
from cfbench.models.revisions import split_revision

# Raise this with any change to the loop, the lessons or the editors' formats that would train another model.
PROCEDURE_VERSION = 1
NAMED_WHERE_SET = ("freeze_embeddings", "early_stopping")  # so that a recipe without them keeps its key


@dataclass(frozen=True)
class TrainingJob:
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


def as_cached(job: TrainingJob) -> TrainingJob:
    """The job under the revision that the cache has it for, trained or begun, among those with the same files."""
    if Path(job.recipe["model"]).is_dir():
        return job
    revisions = equivalent_revisions(job.recipe["model"])
    variants = [replace(job, recipe=job.recipe | {"revision": one}) for one in revisions]
    trained = [one for one in variants if one.folder.is_dir()]
    return next(iter(trained or [one for one in variants if one.checkpoint.exists()]), job)


def step_count(training: Training, examples: int) -> int:
    return training.steps or (training.epochs or 1) * math.ceil(examples / training.batch_size)


def require_labels(examples: list[Example], learner: str) -> None:
    if any(example.label is None for example in examples):
        raise UserError(
            f"{learner} learns from labels, and these rows have none. Add them, or use one that is not trained."
        )


def make_recipe(model: str, training: Training, task: Task, examples: list[Example], dtype: str) -> dict[str, Any]:
    return {
        "procedure": PROCEDURE_VERSION,
        "model": model,
        "revision": revision(model),
        "training": training.model_dump(exclude={key for key in NAMED_WHERE_SET if not getattr(training, key)}),
        "precision": "bfloat16" if dtype == "bfloat16" else "float32",
        "labels": task.labels,
        "examples": examples_digest(examples),
    } | ({"new_words": made_up_words(task)} if task.shortcut else {})


def find_or_train(job: "TrainingJob", train: Callable[[Path], dict[str, Any]]) -> Path:
    """The job's folder. `train` saves a missing model into a folder, and returns its log."""
    folder = job.folder
    ensure_writable(folder.parent, OTHER_CACHE)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        note(f"Another run is training this {job.name}; waiting for it.")
        lock.acquire()
    try:
        if not is_complete(folder):
            _train_into(job, train)
    finally:
        lock.release()
    return folder


def is_complete(folder: Path) -> bool:
    manifest = read_manifest(folder)
    return manifest is not None and manifest.get("files") == folder_digest(folder, without=MANIFEST)


def _train_into(job: "TrainingJob", train: Callable[[Path], dict[str, Any]]) -> None:
    folder, recipe = job.folder, job.stored_recipe
    if folder.exists():
        warn(f"The trained model in {folder} is damaged, and is replaced.")
    note(f"Training a {job.name} from {recipe['model']}, since the cache has none. It is kept in {folder}")
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    log = train(partial)
    manifest = {"format_version": MANIFEST_VERSION, "recipe": recipe, "log": log, "files": folder_digest(partial)}
    write_atomically(partial / MANIFEST, json.dumps(manifest, indent=2))
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
    job.checkpoint.unlink(missing_ok=True)
