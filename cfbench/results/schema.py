"""What result files hold. docs/results.md describes each key."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from cfbench.text import Fields, Span

FORMAT_VERSION = 1
LEVELS = (10, 20, 30, 40, 50)


@dataclass(slots=True, kw_only=True)  # as a pydantic model it takes five times the memory, and a run has very many
class Step:
    percent: int
    selected: list[int]
    fields: Fields | None = None
    margin: float | None  # None where the predictor could give none
    kept_unselected: bool = True

    @property
    def flipped(self) -> bool:
        return self.margin is not None and self.margin < 0


class Search(BaseModel):
    flipped_at: int | None = None
    steps: list[Step] = []

    def add(self, step: Step) -> None:
        self.steps.append(step)
        if self.flipped_at is None and step.flipped:
            self.flipped_at = step.percent


class Record(BaseModel):
    """One method on one example: a row of a samples file."""

    id: str
    fields: Fields | None = None
    prompt: str | None = None
    gold: str | None = None
    target: str
    foil: str
    margin: float
    units: list[Span]
    scores: list[float] | None
    error: str | None = None
    strategies: dict[str, Search] = {}


class Figures(BaseModel):
    mask_percent: float
    mask_percent_ci: tuple[float, float]
    flip_rate: float
    flip_rate_ci: tuple[float, float]
    flip_curve: dict[int, float]
    changed_other_text: float
    unscored_steps: int


class Cost(BaseModel):
    forward_tokens: int
    backward_tokens: int
    generator_tokens: int = 0
    seconds: float


class Setup(BaseModel):
    """All that must be equal for two methods to share a ranking."""

    task_version: str
    labels: list[str]
    examples: str
    unit: str
    seed: int
    method_seed: int
    predictor: dict[str, Any]


class Summary(BaseModel):
    format_version: int = FORMAT_VERSION
    task: str
    method: str
    n: int = Field(gt=0)
    failures: int
    accuracy: float
    macro_f1: float | None = None
    results: dict[str, Figures]
    label_balance: dict[str, dict[str, int]]
    excluded: dict[str, int]
    cost: Cost
    setup: Setup
    method_identity: dict[str, Any]
    strategies: dict[str, dict[str, Any]]
    config: dict[str, Any]
    environment: dict[str, Any]


@dataclass
class Result:
    """One method on one task and predictor."""

    summary: Summary
    records: list[Record]
