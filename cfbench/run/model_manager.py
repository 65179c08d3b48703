"""A plan's models as the leader sees them. Each is trained, and loaded in all processes, only once work needs it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from cfbench import __version__
from cfbench.attribution.choosing import DONORS, ChosenMethod
from cfbench.config.profile import EditorSpec, PredictorSpec
from cfbench.config.task import Task
from cfbench.core.cache import Cache, CacheEntry
from cfbench.core.errors import Stopped
from cfbench.core.text import Example
from cfbench.data.examples import examples_digest, labels_in_turn, training_examples
from cfbench.data.sources import split_files
from cfbench.editors.formats import cues_for
from cfbench.editors.training import editor_training_job
from cfbench.models.files import equivalent_revisions, file_hash, may_run_own_code, read_manifest, revision
from cfbench.models.probing import SEES_PADDING
from cfbench.models.revisions import split_revision
from cfbench.models.trained import TrainingJob, as_cached, find_or_train, is_complete
from cfbench.predictors.source import resolve_source
from cfbench.predictors.training import predictor_training_job
from cfbench.predictors.user_functions import revision_of
from cfbench.run import cache_keys
from cfbench.run.plan import Plan
from cfbench.run.worker import Worker

PREDICTOR = ""  # among the editors' labels, which are never empty
MOST_DONORS = 2000
R = TypeVar("R")


class ModelManager:
    def __init__(self, plan: Plan, worker: Worker, work: Cache) -> None:
        self._plan, self._worker, self._cache, self._processes = plan, worker, work, worker.processes
        self._machine = cache_keys.arithmetic(worker.hardware.device.type, worker.hardware.dtype_name)
        self._folders: dict[str, Path] = {}  # of the trained models that were found whole
        self._keys: dict[str, str] = {}
        self._loaded: set[str] = set()

    @cached_property
    def training(self) -> list[Example]:
        return self._training_examples(self._plan.task)

    @cached_property
    def training_jobs(self) -> dict[str, TrainingJob]:
        """By label, for the models that are trained."""
        plan, dtype = self._plan, self._worker.hardware.dtype_name
        training_jobs = {}
        if plan.uses_predictor and plan.predictor.training:
            training_jobs[PREDICTOR] = self._predictor_course(dtype)
        for label, spec in plan.writers.items():
            if spec.training:
                training_jobs[label] = as_cached(editor_training_job(spec, plan.task, self.training, dtype))
        return training_jobs

    def check_training_data(self) -> None:
        """Read it now if anything will need it, so that a fault in it comes before any long work."""
        for label in self.training_jobs:
            self.needs_training(label)
        if any(method.resource == DONORS for method in self._plan.methods):
            self.key(DONORS)

    def needs_training(self, label: str) -> bool:
        if label in self.training_jobs and label not in self._folders and is_complete(self.training_jobs[label].folder):
            self._folders[label] = self.training_jobs[label].folder
        return label in self.training_jobs and label not in self._folders

    def folder(self, label: str) -> Path | None:
        """Where the model is, if it is a trained one. A missing one is trained now."""
        if self.needs_training(label):
            job = self.training_jobs[label]

            def train(folder: Path) -> dict[str, Any]:
                self._loaded.clear()
                return self._everyone(Worker.train, job, folder)

            self._folders[label] = find_or_train(job, train)
        return self._folders.get(label)

    def key(self, label: str) -> str:
        if label == DONORS and label not in self._keys:
            self._keys[label] = examples_digest(self.training[:MOST_DONORS])
        elif label not in self._keys:
            # Work that was done with another commit of the same model files stays under that commit's key.
            candidates = self._writer_keys(label) if label != PREDICTOR else self._predictor_keys()
            stored = self._cache.get(candidates) if len(candidates) > 1 else {}
            self._keys[label] = next((key for key in candidates if key in stored), candidates[0])
        return self._keys[label]

    @cached_property
    def predictor(self) -> dict[str, Any]:
        """Its `identity` for results, its calibration `offsets`, and its stand-ins' `spellings`."""
        spec, key = self._plan.predictor, self.key(PREDICTOR)
        if not (known := self._cache.get([key])):
            self._take_worker()
            described = self._worker.describe_predictor(self._predictor_spec(), self._predictor_texts())
            self._require_unchanged(key, self._predictor_keys(), spec.model)
            known = dict(self._cache.put([CacheEntry(key, "model", self._plan.task.task, spec.model, described)]))
        identity = known[key]["identity"] | {"name": spec.name_in_results}
        if PREDICTOR in self.training_jobs:
            identity["trained"] = _as_requested(identity["trained"], spec.model)
        return known[key] | {"identity": identity}

    @cached_property
    def has_likelihoods(self) -> bool:
        return resolve_source(self._plan.predictor).family == "causal"

    def writer_identity(self, label: str) -> dict[str, Any]:
        spec, key, folder = self._plan.writers[label], self.key(label), self.folder(label)
        weights = self._cache.get([key]).get(key) or self._load_writer(label)
        manifest = read_manifest(folder or Path(spec.model))
        return spec.model_dump(exclude={"parameters", "training"}) | {
            "model": split_revision(spec.model)[0],
            "cues": cues_for(spec, self._plan.task).words,
            "weights": weights,
            "trained": manifest and _as_requested(manifest["recipe"], spec.model),
        }

    def method_identity(self, method: ChosenMethod) -> dict[str, Any]:
        if method.resource == DONORS:
            return method.identity | {"donors": self.key(DONORS)}
        return method.identity | ({"generator": self.writer_identity(method.resource)} if method.resource else {})

    def load(self, label: str) -> None:
        """The donors need the predictor first."""
        self._take_worker()
        if label in self._loaded:
            return
        if label == PREDICTOR:
            self._load_predictor()
        elif label == DONORS:
            self._everyone(Worker.load_donors, [example.fields for example in self.training[:MOST_DONORS]])
        else:
            self._load_writer(label)
        self._loaded.add(label)

    def _load_predictor(self) -> None:
        spec = self._predictor_spec()
        shots = labels_in_turn(self._predictor_texts())[: spec.num_fewshot]
        self._everyone(Worker.load_predictor, spec, PREDICTOR in self.training_jobs, shots, self.predictor)

    def _take_worker(self) -> None:
        if self._worker.plan is not self._plan:
            number = next(i for i, plan in enumerate(self._worker.plans) if plan is self._plan)
            self._processes.everyone(self._worker, Worker.turn_to, number)
            self._loaded.clear()

    def _everyone(self, job: Callable[..., R], *arguments: Any) -> R:
        self._take_worker()
        return self._processes.everyone(self._worker, job, *arguments)

    def _load_writer(self, label: str) -> str:
        spec = self._plan.writers[label]
        weights = self._everyone(Worker.load_writer, label, self.folder(label))
        self._require_unchanged(self.key(label), self._writer_keys(label), spec.model)
        stays = {PREDICTOR} if isinstance(spec, EditorSpec) else {PREDICTOR, DONORS, *self._plan.generators}
        self._loaded = self._loaded & stays | {label}
        self._cache.put([CacheEntry(self.key(label), "model", self._plan.task.task, spec.model, weights)])
        return weights

    @staticmethod
    def _require_unchanged(key: str, keys_now: list[str], name: str) -> None:
        if key not in keys_now:
            raise Stopped(f"The files of {name} have changed since this run began.")

    def _training_examples(self, task: Task) -> list[Example]:
        examples = training_examples(task, self._plan.settings.data_dir)
        pinned = self._plan.training_rows.get(task.task)
        return pinned.select(task, examples) if pinned else examples

    def _predictor_course(self, dtype: str) -> TrainingJob:
        """Another task's training split is read only to train on it. To find a trained model, its digest is enough."""
        spec, task = self._plan.predictor, self._plan.predictor_task
        if task is self._plan.task:
            return as_cached(predictor_training_job(spec, task, self.training, dtype))
        key = self._training_data_key(task)
        if key and (known := self._cache.get([key])):
            job = predictor_training_job(spec, task, [], dtype)
            job = as_cached(replace(job, recipe=job.recipe | {"examples": known[key]}))
            if is_complete(job.folder):
                self._folders[PREDICTOR] = job.folder
                return job
        job = as_cached(predictor_training_job(spec, task, self._training_examples(task), dtype))
        if key:
            self._cache.put([CacheEntry(key, "file hash", "", task.task, job.recipe["examples"])])
        return job

    def _training_data_key(self, task: Task) -> str | None:
        """Of all that decides the task's training examples. None where the data is not in files."""
        if not task.training_split:
            return None
        splits = [
            split_files(task, one, self._plan.settings.data_dir) for one in (task.training_split, task.test_split)
        ]
        if not all(splits):
            return None
        hashes = [[file_hash(path) for path in paths] for paths in splits]
        pinned = self._plan.training_rows.get(task.task)
        return cache_keys.key("training examples", __version__, task.model_dump(), hashes, pinned and pinned.examples)

    def _predictor_spec(self) -> PredictorSpec:
        trained = {"model": str(self.folder(PREDICTOR)), "adapter": None, "training": None, "trained_on": None}
        return self._plan.predictor.model_copy(update=trained if PREDICTOR in self.training_jobs else {})

    def _predictor_texts(self) -> list[Example]:
        spec = self._plan.predictor
        return self.training if spec.num_fewshot or spec.calibration_texts else []

    def _predictor_keys(self) -> list[str]:
        """One for each revision that has the same files, the current one first. So are a writer's."""
        spec = self._predictor_spec()
        source = resolve_source(spec)
        if source.family == "function":
            choices = [[revision_of(source.model)]]
        else:
            choices = [equivalent_revisions(name) for name in (source.model, source.adapter) if name]
        extras = ["with its own code"] if may_run_own_code(source.model) else []
        extras += [version("peft")] if source.adapter else []
        extras += ["unpadded"] if source.architecture in SEES_PADDING else []  # release 0.1.0 stored padded answers
        texts = examples_digest(self._predictor_texts())
        return [
            cache_keys.predictor_key(spec, [*revisions, *extras], self._plan.task, texts, self._machine)
            for revisions in product(*choices)
        ]

    def _writer_keys(self, label: str) -> list[str]:
        spec, folder = self._plan.writers[label], self.folder(label)
        manifest = folder and read_manifest(folder)
        revisions = [manifest["files"]] if manifest else equivalent_revisions(spec.model)
        return [
            cache_keys.editor_key(spec, one, cues_for(spec, self._plan.task).words, self._machine) for one in revisions
        ]


def _as_requested(recipe: dict[str, Any], model: str) -> dict[str, Any]:
    """A model may have been trained from another commit with the same files. Results name the one that was pinned."""
    return recipe | {"revision": revision(model)} if split_revision(model)[1] else recipe
