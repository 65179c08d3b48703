"""A plan's models: checking, training and loading them, and the keys and identities that stand for them.

Models go by a label: `PREDICTOR`, a strategy's label for its editor, or a method's `resource` for what it uses, such
as a generator. The manager lives in the first process and holds no model itself. It tells all workers which to load.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from cfbench import __version__
from cfbench.attribution.choosing import DONORS, LEXICON, PARENT, ChosenMethod
from cfbench.config.profile import EditorSpec, PredictorSpec
from cfbench.config.task import Task
from cfbench.core.cache import Cache, CacheEntry
from cfbench.core.console import activity
from cfbench.core.errors import Stopped, UserError
from cfbench.core.text import Example
from cfbench.data.examples import examples_digest, labels_in_turn, training_examples
from cfbench.data.sources import split_files
from cfbench.editors.formats import cues_for
from cfbench.editors.training import editor_training_job
from cfbench.models.files import equivalent_revisions, file_hash, read_manifest, revision
from cfbench.models.lexicon import LEXICON_VERSION, Lexicon, first_texts, fit_lexicon
from cfbench.models.revisions import split_revision
from cfbench.models.trained import TrainingJob, as_cached, find_or_train, is_complete
from cfbench.predictors.interface import Capability
from cfbench.predictors.source import PredictorSource, resolve_source
from cfbench.predictors.training import predictor_training_job
from cfbench.predictors.twins import Twin
from cfbench.run import cache_keys
from cfbench.run.plan import Plan
from cfbench.run.worker import Worker

PREDICTOR = ""  # no strategy's label is empty
MOST_DONORS = 2000
SPARE_FACTOR = 100  # workers get so many times the texts that calibration needs, since some may be too long
R = TypeVar("R")


class ModelManager:
    def __init__(self, plan: Plan, worker: Worker, cache: Cache) -> None:
        self._plan, self._worker, self._cache = plan, worker, cache
        self._arithmetic = cache_keys.arithmetic(worker.hardware.device.type, worker.hardware.dtype_name)
        self._trained: set[str] = set()  # the labels whose trained model was found complete
        self._keys: dict[str, str] = {}
        self._loaded: set[str] = set()

    @cached_property
    def source(self) -> PredictorSource:
        return resolve_source(self._plan.predictor)

    @property
    def has_likelihoods(self) -> bool:
        return Capability.LIKELIHOODS in self.source.capabilities

    def check(self) -> None:
        """Refuse, before any long work, faulty training data and models that don't suit their job."""
        plan = self._plan
        untrained = [label for label in self.training_jobs if self.needs_training(label)]
        if any(method.resource == DONORS for method in plan.methods):
            self.key(DONORS)  # which reads the training data
        if (plan.uses_predictor and plan.task.twin) or any(method.resource == LEXICON for method in plan.methods):
            self.key(LEXICON)  # which fits it
        if plan.uses_predictor and plan.measures_ood and not self.has_likelihoods:
            raise UserError(
                f"--ood needs a language model's likelihoods, and {self.source.model} has none here. Leave it out: "
                f"'cfbench detect --task {plan.task.task} --strategy all' measures the same for a classifier."
            )

        # A model that the cache knows has been loaded before. Not checking it again saves importing transformers.
        def is_new(label: str) -> bool:
            return label in untrained or not self._cache.get([self.key(label)])

        if plan.uses_predictor and is_new(PREDICTOR):
            from cfbench.predictors.loading import check_predictor

            check_predictor(plan.predictor, self.source, plan.task)
        for other in (other for label, other in plan.other_models.items() if label != PARENT and is_new(label)):
            from cfbench.predictors.loading import check_predictor

            check_predictor(other, resolve_source(other), plan.task)
        for spec in (spec for label, spec in plan.editors_and_generators.items() if is_new(label)):
            from cfbench.editors.loading import check_editor

            check_editor(spec)

    # Training

    @cached_property
    def training_examples(self) -> list[Example]:
        return self._training_examples_of(self._plan.task)

    @cached_property
    def training_jobs(self) -> dict[str, TrainingJob]:
        """By label, for every model that the plan trains, whether or not the cache has it."""
        plan, dtype = self._plan, self._worker.hardware.dtype_name
        jobs = {}
        if plan.uses_predictor and plan.predictor.training:
            jobs[PREDICTOR] = self._predictor_job(dtype)
        for label, spec in plan.editors_and_generators.items():
            if spec.training:
                jobs[label] = as_cached(editor_training_job(spec, plan.task, self.training_examples, dtype))
        return jobs

    def needs_training(self, label: str) -> bool:
        if label not in self.training_jobs or label in self._trained:
            return False
        if is_complete(self.training_jobs[label].folder):
            self._trained.add(label)
        return label not in self._trained

    def train_missing(self, labels: Iterable[str]) -> None:
        """Train those of these models that the plan trains and the cache lacks. Nothing else starts a training."""
        for label in filter(self.needs_training, labels):
            job = self.training_jobs[label]
            self._loaded.clear()  # training frees all other models
            find_or_train(job, partial(self._in_all_workers, Worker.train, job))
            self._trained.add(label)

    def trained_folder(self, label: str) -> Path | None:
        """Return where a trained model is, or None for a model that is used as it comes."""
        if self.needs_training(label):
            raise RuntimeError(f"The {self.training_jobs[label].name} is needed before train_missing has trained it.")
        return self.training_jobs[label].folder if label in self.training_jobs else None

    def _training_examples_of(self, task: Task) -> list[Example]:
        examples = training_examples(task, self._plan.settings.data_dir)
        pinned = self._plan.training_rows.get(task.task)
        return pinned.select(task, examples) if pinned else examples

    def _predictor_job(self, dtype: str) -> TrainingJob:
        """Another task's training split is read only to train on it. To find a trained model, its digest is enough."""
        spec, task = self._plan.predictor, self._plan.predictor_task
        if task is self._plan.task:
            return as_cached(predictor_training_job(spec, task, self.training_examples, dtype))
        key = self._training_data_key(task)
        if key and (known := self._cache.get([key])):
            job = predictor_training_job(spec, task, [], dtype)
            job = as_cached(replace(job, recipe=job.recipe | {"examples": known[key]}))
            if is_complete(job.folder):
                self._trained.add(PREDICTOR)
                return job
        job = as_cached(predictor_training_job(spec, task, self._training_examples_of(task), dtype))
        if key:
            self._cache.put([CacheEntry(key, "file hash", "", task.task, job.recipe["examples"])])
        return job

    def _training_data_key(self, task: Task) -> str | None:
        """Return a key of all that decides the task's training examples, or None where the data is not in files."""
        if not task.training_split:
            return None
        data_dir = self._plan.settings.data_dir
        splits = [split_files(task, split, data_dir) for split in (task.training_split, task.test_split)]
        if not all(splits):
            return None
        hashes = [[file_hash(path) for path in paths] for paths in splits]
        pinned = self._plan.training_rows.get(task.task)
        return cache_keys.key("training examples", __version__, task.model_dump(), hashes, pinned and pinned.examples)

    # The lexicon, and the twin that is made with it

    @cached_property
    def lexicon(self) -> Lexicon:
        """Fit the task's lexicon, unless the cache has it. To find it there, the data files' hashes are enough."""
        task = self._plan.task
        # A twin task shares the lexicon of the task that it is made from.
        plain = task.model_copy(update={"task": task.task.removesuffix("+twin"), "description": "", "twin": False})
        is_pinned = task.twin and task.task in self._plan.training_rows  # under its own name, which `plain` lacks
        training = self._training_data_key(task if is_pinned else plain) or cache_keys.key(
            examples_digest(first_texts(self.training_examples)), [*task.columns], task.labels
        )
        if not (known := self._cache.get([key := cache_keys.lexicon_key(training)])):
            examples = first_texts(self.training_examples)
            with activity("the lexicon"):
                fitted = fit_lexicon(examples, len(task.labels))
            known = dict(self._cache.put([CacheEntry(key, "model", task.task, "lexicon", fitted)]))
        return Lexicon(*known[key])

    @property
    def _twin(self) -> Twin | None:
        return Twin(self.lexicon, self._plan.settings.twin_seed or 0) if self._plan.task.twin else None

    # Cache keys

    def key(self, label: str) -> str:
        """Return the key that stands for this model in the keys of its work."""
        if label == DONORS and label not in self._keys:
            self._keys[label] = examples_digest(self.training_examples[:MOST_DONORS])
        elif label == LEXICON and label not in self._keys:
            self._keys[label] = cache_keys.key(self.lexicon)
        elif label not in self._keys:
            # Work that was done with another commit of the same model files stays under that commit's key.
            candidates = self._candidate_keys(label)
            stored = self._cache.get(candidates) if len(candidates) > 1 else {}
            self._keys[label] = next((key for key in candidates if key in stored), candidates[0])
        return self._keys[label]

    def _candidate_keys(self, label: str) -> list[str]:
        """Return a key for each revision that has the same files, the current one first."""
        task = self._plan.task
        if label == PREDICTOR:
            keys, twin = self._predictor_keys(self._predictor_spec(), self._predictor_texts()), self._twin
            return [cache_keys.twin_key(key, self.key(LEXICON), twin.seed) for key in keys] if twin else keys
        if label in self._plan.other_models:
            return [cache_keys.key("other model", key) for key in self._predictor_keys(*self._other_model(label))]
        spec, folder = self._plan.editors_and_generators[label], self.trained_folder(label)
        manifest = folder and read_manifest(folder)
        files = [manifest["files"]] if manifest else equivalent_revisions(spec.model)
        return [cache_keys.editor_key(spec, one, cues_for(spec, task).words, self._arithmetic) for one in files]

    def _predictor_keys(self, spec: PredictorSpec, training: list[Example]) -> list[str]:
        task, texts, revisions = self._plan.task, examples_digest(training), resolve_source(spec).revisions()
        return [cache_keys.predictor_key(spec, one, task, texts, self._arithmetic) for one in revisions]

    def _require_unchanged(self, label: str, name: str) -> None:
        if self.key(label) not in self._candidate_keys(label):
            raise Stopped(f"The files of {name} have changed since this run began.")

    # Identities, which results record

    @cached_property
    def predictor(self) -> dict[str, Any]:
        """Its `identity`, calibration `offsets`, stand-ins' `spellings` and any `twin`'s changes. They are cached."""
        spec, key = self._plan.predictor, self.key(PREDICTOR)
        if not (known := self._cache.get([key])):
            self._select_plan()
            described = self._worker.describe_predictor(self._predictor_spec(), self._predictor_texts(), self._twin)
            self._require_unchanged(PREDICTOR, spec.model)
            known = dict(self._cache.put([CacheEntry(key, "model", self._plan.task.task, spec.model, described)]))
        identity = known[key]["identity"] | {"name": self._plan.predictor_name}
        if PREDICTOR in self.training_jobs:
            identity["trained"] = _as_requested(identity["trained"], spec.model)
        return known[key] | {"identity": identity}

    @property
    def predictor_description(self) -> str:
        identity = self.predictor["identity"]
        details = [identity["family"]]
        if "prompt_style" in identity:
            details.append(f"{identity['prompt_style']} prompt")
        if self.source.has_weights:
            details += [identity["dtype"], str(self._worker.hardware.device)]
        return f"{identity['name']} ({', '.join(details)})"

    def strategy_identity(self, label: str) -> dict[str, Any]:
        if self._plan.strategies[label]:
            return self._editor_identity(label)
        rule = self.predictor["identity"]["stand_ins"].get(label)
        return {"kind": label} | ({"stand_in": rule} if rule else {})

    def method_identity(self, method: ChosenMethod) -> dict[str, Any]:
        if method.resource == DONORS:
            return method.identity | {"donors": self.key(DONORS)}
        if method.resource == LEXICON:
            fitted_on = {"texts": self.lexicon.texts, "examples": self.lexicon.examples}
            return method.identity | {"lexicon": {"version": LEXICON_VERSION, **fitted_on}}
        if method.resource and method.other_model:
            key = self.key(method.resource)
            identity = self._cache.get([key]).get(key) or self._load_other_model(method.resource)
            return method.identity | {"other_model": identity | {"name": method.other_model.name_in_results}}
        return method.identity | ({"generator": self._editor_identity(method.resource)} if method.resource else {})

    def _editor_identity(self, label: str) -> dict[str, Any]:
        """Describe an editor or a generator."""
        spec, key = self._plan.editors_and_generators[label], self.key(label)
        weights = self._cache.get([key]).get(key) or self._load_editor(label)
        manifest = read_manifest(self.trained_folder(label) or Path(spec.model))
        return spec.model_dump(exclude={"parameters", "training"}) | {
            "model": split_revision(spec.model)[0],
            "cues": cues_for(spec, self._plan.task).words,
            "weights": weights,
            "trained": manifest and _as_requested(manifest["recipe"], spec.model),
        }

    # Loading

    def load(self, label: str) -> None:
        """Have every worker load this model, unless they hold it. The donors need the predictor first."""
        self._select_plan()
        if label in self._loaded:
            return
        if label == PREDICTOR:
            spec = self._predictor_spec()
            shots = labels_in_turn(self._predictor_texts())[: spec.num_fewshot]
            is_trained = PREDICTOR in self.training_jobs
            self._in_all_workers(Worker.load_predictor, spec, is_trained, shots, self._twin, self.predictor)
        elif label == LEXICON:
            self._in_all_workers(Worker.load_lexicon, self.lexicon)
        elif label in self._plan.other_models:
            self._load_other_model(label)
        elif label == DONORS:
            self._in_all_workers(Worker.load_donors, [one.fields for one in self.training_examples[:MOST_DONORS]])
        else:
            self._load_editor(label)
        self._loaded.add(label)

    def _load_editor(self, label: str) -> str:
        """Load an editor or a generator, and return its weights' digest."""
        spec = self._plan.editors_and_generators[label]
        weights = self._in_all_workers(Worker.load_editor, label, self.trained_folder(label))
        self._require_unchanged(label, spec.model)
        stays = {PREDICTOR} if isinstance(spec, EditorSpec) else self._loaded_for_methods
        self._loaded = self._loaded & stays | {label}
        self._cache.put([CacheEntry(self.key(label), "model", self._plan.task.task, spec.model, weights)])
        return weights

    def _load_other_model(self, label: str) -> dict[str, Any]:
        """Load a model that a method explains in the predictor's place, and return its identity."""
        spec, training = self._other_model(label)
        is_trained = label == PARENT and PREDICTOR in self.training_jobs
        needed = labels_in_turn(training)[: spec.num_fewshot + SPARE_FACTOR * spec.calibration_texts]
        own_weights = self.predictor["identity"].get("weights")
        identity = self._in_all_workers(Worker.load_other_model, label, spec, is_trained, needed, own_weights)
        self._require_unchanged(label, spec.model)
        self._loaded = self._loaded & self._loaded_for_methods | {label}
        self._cache.put([CacheEntry(self.key(label), "model", self._plan.task.task, spec.model, identity)])
        return identity

    @property
    def _loaded_for_methods(self) -> set[str]:
        """The labels of all that is in memory together while the methods run."""
        return {PREDICTOR, *(method.resource for method in self._plan.methods if method.resource)}

    def _other_model(self, label: str) -> tuple[PredictorSpec, list[Example]]:
        """Return its settings, and the texts for its few-shot prompt and its calibration."""
        if label == PARENT:
            return self._predictor_spec(), self._predictor_texts()
        return self._plan.other_models[label], []

    def _predictor_spec(self) -> PredictorSpec:
        """Return the settings to load the predictor with. A trained one is loaded from its folder."""
        if not (folder := self.trained_folder(PREDICTOR)):
            return self._plan.predictor
        trained = {"model": str(folder), "adapter": None, "training": None, "trained_on": None}
        return self._plan.predictor.model_copy(update=trained)

    def _predictor_texts(self) -> list[Example]:
        spec = self._plan.predictor
        return self.training_examples if spec.num_fewshot or spec.calibration_texts else []

    def _select_plan(self) -> None:
        """Workers serve all plans of a command, one at a time."""
        if self._worker.plan is not self._plan:
            number = next(i for i, plan in enumerate(self._worker.plans) if plan is self._plan)
            self._worker.processes.run_on_all(self._worker, Worker.select_plan, number)
            self._loaded.clear()

    def _in_all_workers(self, function: Callable[..., R], *arguments: Any) -> R:
        self._select_plan()
        return self._worker.processes.run_on_all(self._worker, function, *arguments)


def _as_requested(recipe: dict[str, Any], model: str) -> dict[str, Any]:
    """A model may have been trained from another commit with the same files. Results name the one that was pinned."""
    return recipe | {"revision": revision(model)} if split_revision(model)[1] else recipe
