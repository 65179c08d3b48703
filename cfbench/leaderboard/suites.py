"""Suites: the runs that a leaderboard compares, with their examples and set-ups pinned.

A suite is a YAML file. Its pins are in NAME.pins.json beside it, which `cfbench submit --pin` writes.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from cfbench.attribution.registry import find_methods
from cfbench.config.files import Schema, read_yaml, suite_files, validated
from cfbench.config.specs import UnitName
from cfbench.config.task import TWIN
from cfbench.core import migration
from cfbench.core.digests import digest
from cfbench.core.errors import UserError, brief, unknown
from cfbench.core.selection import DEFAULT_LEVELS, Levels
from cfbench.data.examples import SUFFIX, TrainingRows
from cfbench.results.files import summary_path
from cfbench.results.schema import RankingMetric, Setup, Summary, strategy_version, version_changes

BOARD, METHODS = Path("leaderboard/results"), Path("methods")  # relative to a checkout of cfbench
MAIN_SUITE = "main"
DEFAULT_SUITE = "submission"  # of `cfbench submit` and `cfbench review`
# These train nothing, so a pull request's check can repeat them.
REVIEWED_SUITES = (MAIN_SUITE, "rag", "lm", DEFAULT_SUITE)
COMMIT_LENGTH = 40  # of a commit on the hub; a local folder's revision is a shorter hash


class SuiteRun(Schema):
    task: str
    profile: str
    methods: list[str] = []  # the methods that the board should have
    ood: list[str] = []  # the methods whose edits get out-of-distribution rates, which needs all levels
    slow_methods: list[str] = []  # further methods, which run only on the suite's first `slow_limit` examples
    limit: PositiveInt | None = None  # in place of the suite's
    unit: UnitName | None = None  # likewise
    most_passes: PositiveInt | None = None  # likewise
    top_k: list[PositiveInt] = []  # in place of the default levels

    @property
    def name(self) -> str:
        return f"{self.task}/{Path(self.profile).stem}"

    def lists(self, method: str) -> bool:
        """Whether the suite itself asks for the method here. Any other is an entry, to which further rules apply."""
        return method in (*self.methods, *self.slow_methods) or ("all" in self.methods and method in find_methods())

    @property
    def levels(self) -> Levels:
        return Levels(tuple(sorted(set(self.top_k))), are_counts=True) if self.top_k else DEFAULT_LEVELS


class TwinWords(Schema):
    """What a twin changes. See `predictors.twins.Changes`."""

    visible: dict[str, list[int]]
    muted: dict[str, list[int]]
    rewired: dict[str, str]


class EvaluationRows(Schema):
    """The rows of a test split that a suite samples from, where it does not use them all."""

    ids: list[str]


class Pin(BaseModel):
    """The set-up, strategies and example ids that every result of a run must match."""

    format_version: int = migration.FORMAT_VERSION
    setup: Setup
    strategies: dict[str, dict[str, Any]]
    ids: list[str]
    twin: TwinWords | None = None

    def changes_to(self, versions: Mapping[str, int], strategies: Mapping[str, int]) -> list[str]:
        """Name what has other versions in the pin than these of a set-up and of strategies."""
        changed = (
            name for name, own in self.strategies.items() if strategies.get(name, own["version"]) != own["version"]
        )
        return [*version_changes(self.setup.versions, versions), *(f"the edits of {name}" for name in changed)]

    @property
    def outdated(self) -> list[str]:
        """Name what this release computes differently from the one that pinned the run."""
        strategies = {name: strategy_version(identity) for name, identity in self.strategies.items()}
        return self.changes_to(self.setup.current_versions, strategies)


class ModelPin(Schema):
    revision: str = Field(pattern="^[0-9a-f]{40}$")  # the commit on the hub
    files: str | None = None  # a digest of the model's files, which recognises them under another commit


class SuiteFile(Schema):
    suite: str = Field(pattern=r"^\w[\w-]*$")
    version: PositiveInt
    description: str = ""
    explains: str = ""  # the answer to the site's first question that leads to this suite
    order: int = 50  # its position among the leaderboard's suites
    seed: int = 0
    limit: PositiveInt
    slow_limit: PositiveInt = 100
    most_passes: PositiveInt | None = None  # for an entry on a whole sample; on the small one, as many tokens in all
    oracle: bool = False  # the results of `random` also hold the oracle control, which the board shows as a ceiling
    min_runs: PositiveInt = 1  # a method with results on fewer runs gets no overall rank
    unit: UnitName = "token"
    metric: RankingMetric = "mask_percent"
    strategies: list[str]
    compact: bool = False  # its results are stored in the compact format
    keeps_texts: bool = False  # only for data that the project owns
    models: dict[str, ModelPin] = {}  # by the model's name on the hub
    runs: list[SuiteRun]


class Suite(SuiteFile):
    pins_path: Path
    pins: dict[str, Pin]  # by `pin_name`

    @property
    def pinned_runs(self) -> list[SuiteRun]:
        """The runs that accept submissions."""
        return [run for run in self.runs if run.name in self.pins]

    def runs_named(self, names: Sequence[str]) -> list[SuiteRun]:
        """Return the runs that have one of these names or tasks. Without any, return all."""
        if odd := [name for name in names if not any(name in (run.task, run.name) for run in self.runs)]:
            raise UserError(
                f"The suite has no run '{odd[0]}'. Choose from: {', '.join(run.name for run in self.runs)}."
            )
        return [run for run in self.runs if not names or {run.task, run.name} & set(names)]

    def limit_of(self, run: SuiteRun, method: str = "", size: int | None = None) -> int:
        """Return the number of examples that the method must have on this run.

        A run with slow methods has a small sample. Any other method may ask for that by its `size`.
        """
        limit = run.limit or self.limit
        is_slow = method in run.slow_methods or (run.slow_methods and size == self.slow_limit)
        return min(limit, self.slow_limit) if is_slow else limit

    def pin_name(self, run: SuiteRun, method: str = "", size: int | None = None) -> str:
        """Return the key of the method's pin. The small sample has a pin of its own."""
        limit = self.limit_of(run, method, size)
        return run.name if limit == self.limit_of(run) else f"{run.name}, first {limit}"

    def pin_name_of(self, summary: Summary) -> str:
        """Return the key of the pin that a result must match, or "" if it is of none of the suite's runs."""
        return self.pin_name(run, summary.method, summary.n) if (run := self.run_of(summary)) else ""

    def pin_of(self, summary: Summary) -> Pin | None:
        return self.pins.get(self.pin_name_of(summary))

    def run_of(self, summary: Summary) -> SuiteRun | None:
        return next((run for run in self.runs if run.name == run_name(summary)), None)

    def model_pins(self, run: SuiteRun) -> dict[str, ModelPin]:
        """Return the suite file's model pins, plus the commit in each trained model's pinned recipe."""
        pin = self.pins.get(run.name)
        identities = [pin.setup.predictor, *pin.strategies.values()] if pin else []
        recipes = [identity["trained"] for identity in identities if identity.get("trained")]
        from_hub = [recipe for recipe in recipes if len(recipe["revision"]) == COMMIT_LENGTH]
        return {recipe["model"]: ModelPin(revision=recipe["revision"]) for recipe in from_hub} | self.models

    def training_rows(self, task: str) -> TrainingRows | None:
        """Return the pinned rows of the task's training split, if a file beside the suite lists them."""
        path = self.pins_path.with_name(f"{_plain(task)}{SUFFIX}")
        return validated(TrainingRows, _read_json(path), str(path)) if path.exists() else None

    def pins_training_rows(self, summary: Summary) -> bool:
        """Whether the result's models learnt from a training split of which the suite pins some rows."""
        other = (summary.config.get("predictor") or {}).get("trained_on") or {}
        tasks = (summary.task, other.get("task", summary.task))
        return any(self.pins_path.with_name(f"{_plain(task)}{SUFFIX}").exists() for task in tasks)

    def setup_on_board(self, summary: Summary) -> Setup:
        """Return the result's set-up, with the pin's id if it is the pinned one."""
        pin = self.pin_of(summary)
        same = pin.setup if pin and pin.setup.content == summary.setup.content else summary.setup
        return summary.setup.model_copy(update={"id": same.id_on(summary.task)})

    def test_rows(self, task: str) -> frozenset[str]:
        """Return the ids of the pinned rows of the task's test split, or none if the suite samples from all of it."""
        path = self.pins_path.with_name(f"{_plain(task)}.test.json")
        return frozenset(validated(EvaluationRows, _read_json(path), str(path)).ids if path.exists() else ())

    def path_of(self, summary: Summary) -> Path:
        """Return a result's path within a board. Trained editors with different weights get different folders."""
        path = summary_path(Path(self.suite), summary.model_copy(update={"setup": self.setup_on_board(summary)}))
        editors = [summary.strategies[name] for name in self.strategies]
        weights = [editor["weights"] for editor in editors if editor.get("trained")]
        return path.parent.with_name(f"{path.parent.name}-{digest(weights, length=6)}") / path.name if weights else path


def _plain(task: str) -> str:
    """A twin task has the rows of the task that it is made from."""
    return task.removesuffix(f"+{TWIN}")


def run_name(summary: Summary) -> str:
    profile = summary.config.get("profile")
    return f"{summary.task}/{profile.get('profile') if isinstance(profile, dict) else ''}"


def load_suite(name: str) -> Suite:
    """Load a suite and its pins, by the suite's name or the path of its file."""
    if not (path := Path(name) if name.lower().endswith((".yaml", ".yml")) else suite_files().get(name)):
        raise unknown("suite", name, suite_files())
    content, pins_path = validated(SuiteFile, read_yaml(path), str(path)), path.with_suffix(".pins.json")
    pins = _read_json(pins_path, _migrated_pins) if pins_path.exists() else {}
    return validated(Suite, content.model_dump() | {"pins_path": pins_path, "pins": pins}, str(pins_path))


def _migrated_pins(pins: dict[str, Any], path: Path) -> dict[str, Any]:
    return {name: migration.pin(pin, name.rpartition("/")[0], path) for name, pin in pins.items()}


def _read_json(path: Path, migrate: Callable[[Any, Path], Any] = lambda content, _: content) -> Any:
    try:
        return migrate(json.loads(path.read_bytes()), path)
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"Can't read {path} ({brief(error)}). Restore it from git.") from error
