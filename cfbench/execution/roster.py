"""A plan's models as the leader sees them. Each is trained, and loaded in all processes, only once work needs it."""

from collections.abc import Callable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from cfbench.attribution.choosing import DONORS, ChosenMethod
from cfbench.cache import keys
from cfbench.cache.work import Entry, Work
from cfbench.config.profile import EditorSpec, PredictorSpec
from cfbench.config.task import Task
from cfbench.data.examples import examples_digest, labels_in_turn, training_examples
from cfbench.editors.cues import cues_for
from cfbench.errors import Stopped
from cfbench.execution.workshop import Workshop
from cfbench.models.files import revision
from cfbench.models.functions import revision_of
from cfbench.models.trust import is_trusted
from cfbench.plan import Plan
from cfbench.predictors.source import resolve_source
from cfbench.text import Example
from cfbench.training.recipes import Course, editor_course, predictor_course
from cfbench.training.store import find_or_train, is_whole, read_manifest

PREDICTOR = ""  # among the editors' labels, which are never empty
MOST_DONORS = 2000
R = TypeVar("R")


class Roster:
    def __init__(self, plan: Plan, workshop: Workshop, work: Work) -> None:
        self._plan, self._workshop, self._work, self._team = plan, workshop, work, workshop.team
        self._machine = keys.arithmetic(workshop.hardware.device.type, workshop.hardware.dtype_name)
        self._folders: dict[str, Path] = {}  # of the trained models that were found whole
        self._keys: dict[str, str] = {}
        self._loaded: set[str] = set()

    @cached_property
    def training(self) -> list[Example]:
        return training_examples(self._plan.task, self._plan.settings.data_dir)

    @cached_property
    def courses(self) -> dict[str, Course]:
        """By label, for the models that are trained."""
        plan, dtype = self._plan, self._workshop.hardware.dtype_name
        courses = {}
        if plan.uses_predictor and plan.predictor.training:
            courses[PREDICTOR] = predictor_course(plan.predictor, *self._predictor_training(), dtype)
        for label, spec in plan.writers.items():
            if spec.training:
                courses[label] = editor_course(spec, plan.task, self.training, dtype)
        return courses

    def check_training_data(self) -> None:
        """Read it now if anything will need it, so that a fault in it comes before any long work."""
        for label in self.courses:
            self.needs_training(label)
        if any(method.aid == DONORS for method in self._plan.methods):
            self.key(DONORS)

    def needs_training(self, label: str) -> bool:
        if label in self.courses and label not in self._folders and is_whole(self.courses[label].folder):
            self._folders[label] = self.courses[label].folder
        return label in self.courses and label not in self._folders

    def folder(self, label: str) -> Path | None:
        """Where the model is, if it is a trained one. A missing one is trained now."""
        if self.needs_training(label):
            course = self.courses[label]

            def train(folder: Path) -> dict[str, Any]:
                self._loaded.clear()
                return self._everyone(Workshop.train, course, folder)

            self._folders[label] = find_or_train(course, train)
        return self._folders.get(label)

    def key(self, label: str) -> str:
        if label == DONORS and label not in self._keys:
            self._keys[label] = examples_digest(self.training[:MOST_DONORS])
        elif label not in self._keys:
            self._keys[label] = self._writer_key(label) if label != PREDICTOR else self._predictor_key()
        return self._keys[label]

    @cached_property
    def predictor(self) -> dict[str, Any]:
        """Its `identity` for results, its calibration `offsets`, and its stand-ins' `spellings`."""
        spec, key = self._plan.predictor, self.key(PREDICTOR)
        if not (known := self._work.get([key])):
            self._take_workshop()
            described = self._workshop.describe_predictor(self._predictor_spec(), self._predictor_texts())
            self._require_unchanged(key, self._predictor_key(), spec.model)
            known = dict(self._work.put([Entry(key, "model", self._plan.task.task, spec.model, described)]))
        identity = known[key]["identity"] | {
            "name": spec.name or spec.adapter or spec.model + "-ft" * bool(spec.training)
        }
        return known[key] | {"identity": identity}

    @cached_property
    def has_likelihoods(self) -> bool:
        return resolve_source(self._plan.predictor).family == "causal"

    def writer_identity(self, label: str) -> dict[str, Any]:
        spec, key, folder = self._plan.writers[label], self.key(label), self.folder(label)
        weights = self._work.get([key]).get(key) or self._load_writer(label)
        manifest = read_manifest(folder or Path(spec.model))
        return spec.model_dump(exclude={"parameters", "training"}) | {
            "cues": cues_for(spec, self._plan.task).words,
            "weights": weights,
            "trained": manifest and manifest["recipe"],
        }

    def method_identity(self, method: ChosenMethod) -> dict[str, Any]:
        if method.aid == DONORS:
            return method.identity | {"donors": self.key(DONORS)}
        return method.identity | ({"generator": self.writer_identity(method.aid)} if method.aid else {})

    def load(self, label: str) -> None:
        """The donors need the predictor first."""
        self._take_workshop()
        if label in self._loaded:
            return
        if label == PREDICTOR:
            self._load_predictor()
        elif label == DONORS:
            self._everyone(Workshop.load_donors, [example.fields for example in self.training[:MOST_DONORS]])
        else:
            self._load_writer(label)
        self._loaded.add(label)

    def _load_predictor(self) -> None:
        spec = self._predictor_spec()
        shots = labels_in_turn(self._predictor_texts())[: spec.num_fewshot]
        self._everyone(Workshop.load_predictor, spec, PREDICTOR in self.courses, shots, self.predictor)

    def _take_workshop(self) -> None:
        if self._workshop.plan is not self._plan:
            number = next(i for i, plan in enumerate(self._workshop.plans) if plan is self._plan)
            self._team.everyone(self._workshop, Workshop.turn_to, number)
            self._loaded.clear()

    def _everyone(self, job: Callable[..., R], *arguments: Any) -> R:
        self._take_workshop()
        return self._team.everyone(self._workshop, job, *arguments)

    def _load_writer(self, label: str) -> str:
        spec = self._plan.writers[label]
        weights = self._everyone(Workshop.load_writer, label, self.folder(label))
        self._require_unchanged(self.key(label), self._writer_key(label), spec.model)
        stays = {PREDICTOR} if isinstance(spec, EditorSpec) else {PREDICTOR, DONORS, *self._plan.generators}
        self._loaded = self._loaded & stays | {label}
        self._work.put([Entry(self.key(label), "model", self._plan.task.task, spec.model, weights)])
        return weights

    @staticmethod
    def _require_unchanged(key: str, key_now: str, name: str) -> None:
        if key_now != key:
            raise Stopped(f"The files of {name} have changed since this run began.")

    def _predictor_training(self) -> tuple[Task, list[Example]]:
        plan = self._plan
        if plan.predictor_task is plan.task:
            return plan.task, self.training
        return plan.predictor_task, training_examples(plan.predictor_task, plan.settings.data_dir)

    def _predictor_spec(self) -> PredictorSpec:
        trained = {"model": str(self.folder(PREDICTOR)), "adapter": None, "training": None, "trained_on": None}
        return self._plan.predictor.model_copy(update=trained if PREDICTOR in self.courses else {})

    def _predictor_texts(self) -> list[Example]:
        spec = self._plan.predictor
        return self.training if spec.num_fewshot or spec.calibration_texts else []

    def _predictor_key(self) -> str:
        spec = self._predictor_spec()
        source = resolve_source(spec)
        of = revision_of if source.family == "function" else revision
        revisions = [of(name) for name in (source.model, source.adapter) if name]
        revisions += ["with its own code"] if is_trusted(source.model) else []
        revisions += [version("peft")] if source.adapter else []
        texts = examples_digest(self._predictor_texts())
        return keys.predictor_key(spec, revisions, self._plan.task, texts, self._machine)

    def _writer_key(self, label: str) -> str:
        spec, folder = self._plan.writers[label], self.folder(label)
        manifest = folder and read_manifest(folder)
        files = manifest["files"] if manifest else revision(spec.model)
        return keys.editor_key(spec, files, cues_for(spec, self._plan.task).words, self._machine)
