"""A suite: the runs that a leaderboard compares, with their examples and set-ups pinned."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from cfbench.config.files import Schema, read_yaml, validated
from cfbench.errors import UserError, brief, unknown
from cfbench.results.schema import Setup, Summary

BOARD = Path("leaderboard/results")  # in a checkout


class SuiteRun(Schema):
    task: str
    profile: str
    methods: list[str] = []  # those that the board is meant to have

    @property
    def name(self) -> str:
        return f"{self.task}/{Path(self.profile).stem}"


class Pin(BaseModel):
    setup: Setup
    strategies: dict[str, dict[str, Any]]
    ids: list[str]


class SuiteFile(Schema):
    suite: str = Field(pattern=r"^\w[\w-]*$")
    version: PositiveInt
    description: str = ""
    order: int = 50  # on the board
    seed: int = 0
    limit: PositiveInt
    strategies: list[str]
    ood: bool = False
    keeps_texts: bool = False  # only for data that the project owns
    runs: list[SuiteRun]


class Suite(SuiteFile):
    pins_path: Path
    pins: dict[str, Pin]  # by the run's name

    def run_of(self, summary: Summary) -> SuiteRun | None:
        profile = summary.config.get("profile", {}).get("profile")
        return next((run for run in self.runs if run.name == f"{summary.task}/{profile}"), None)


def suite_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(resources.files("cfbench.suites"))).glob("*.yaml"))}


def load_suite(name: str) -> Suite:
    """By its name or its file. Its pins lie beside that."""
    if not (path := Path(name) if name.lower().endswith((".yaml", ".yml")) else suite_files().get(name)):
        raise unknown("suite", name, suite_files())
    content, pins_path = validated(SuiteFile, read_yaml(path), str(path)), path.with_suffix(".pins.json")
    try:
        pins = json.loads(pins_path.read_bytes()) if pins_path.exists() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read {pins_path} ({brief(error)}). Restore it from git.") from error
    return validated(Suite, content.model_dump() | {"pins_path": pins_path, "pins": pins}, str(pins_path))
