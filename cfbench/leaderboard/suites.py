"""A suite: the runs that a leaderboard compares, with their examples and set-ups pinned."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from cfbench.config.files import Schema, read_yaml, suite_files, validated
from cfbench.core.digests import digest
from cfbench.core.errors import UserError, brief, unknown
from cfbench.data.examples import SUFFIX, TrainingRows
from cfbench.results.files import summary_path
from cfbench.results.schema import Setup, Summary

BOARD = Path("leaderboard/results")  # in a checkout
COMMIT_LENGTH = 40  # a folder's revision is a shorter hash


class SuiteRun(Schema):
    task: str
    profile: str
    methods: list[str] = []  # those that the board is meant to have
    ood: list[str] = []  # the methods whose edits get out-of-distribution rates, for which all levels must run

    @property
    def name(self) -> str:
        return f"{self.task}/{Path(self.profile).stem}"


class Pin(BaseModel):
    setup: Setup
    strategies: dict[str, dict[str, Any]]
    ids: list[str]


class ModelPin(Schema):
    revision: str = Field(pattern="^[0-9a-f]{40}$")  # the commit on the hub
    files: str | None = None  # the digest of its model files, by which another commit of them is recognised


class SuiteFile(Schema):
    suite: str = Field(pattern=r"^\w[\w-]*$")
    version: PositiveInt
    description: str = ""
    order: int = 50  # on the board
    seed: int = 0
    limit: PositiveInt
    strategies: list[str]
    keeps_texts: bool = False  # only for data that the project owns
    models: dict[str, ModelPin] = {}  # by the model's name on the hub
    runs: list[SuiteRun]


class Suite(SuiteFile):
    pins_path: Path
    pins: dict[str, Pin]  # by the run's name

    def run_of(self, summary: Summary) -> SuiteRun | None:
        return next((run for run in self.runs if run.name == run_name(summary)), None)

    def model_pins(self, run: SuiteRun) -> dict[str, ModelPin]:
        """The suite file's, and for any other model that the run trains, the commit in its pinned recipe."""
        pin = self.pins.get(run.name)
        identities = [pin.setup.predictor, *pin.strategies.values()] if pin else []
        recipes = [one["trained"] for one in identities if one.get("trained")]
        from_hub = [one for one in recipes if len(one["revision"]) == COMMIT_LENGTH]
        return {one["model"]: ModelPin(revision=one["revision"]) for one in from_hub} | self.models

    def training_rows(self, task: str) -> TrainingRows | None:
        """The pinned part of the task's training split, if a file beside the suite's names one."""
        path = self.pins_path.with_name(f"{task}{SUFFIX}")
        return validated(TrainingRows, _read_json(path), str(path)) if path.exists() else None

    def path_of(self, summary: Summary) -> Path:
        """Within a board. Results of editors with other weights lie apart, as those of other predictors do."""
        path = summary_path(Path(self.suite), summary)
        weights = [own["weights"] for name in self.strategies if (own := summary.strategies[name]).get("trained")]
        return path.parent.with_name(f"{path.parent.name}-{digest(weights, length=6)}") / path.name if weights else path


def run_name(summary: Summary) -> str:
    profile = summary.config.get("profile")
    return f"{summary.task}/{profile.get('profile') if isinstance(profile, dict) else ''}"


def load_suite(name: str) -> Suite:
    """By its name or its file. Its pins lie beside that."""
    if not (path := Path(name) if name.lower().endswith((".yaml", ".yml")) else suite_files().get(name)):
        raise unknown("suite", name, suite_files())
    content, pins_path = validated(SuiteFile, read_yaml(path), str(path)), path.with_suffix(".pins.json")
    pins = _read_json(pins_path) if pins_path.exists() else {}
    return validated(Suite, content.model_dump() | {"pins_path": pins_path, "pins": pins}, str(pins_path))


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read {path} ({brief(error)}). Restore it from git.") from error
