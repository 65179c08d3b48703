"""What result files hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt

from cfbench.core.selection import LEVELS
from cfbench.core.text import Fields, Span
from cfbench.results.statistics import ALPHA

BASELINE, TRUTH = "random", "truth"
PLACEBO, REVERSED, ORACLE = "placebo", "reversed", "oracle"
ALONE = "alone"  # the top units stay and all others go, for sufficiency
TOWARD_FOIL, TOWARD_TARGET = "toward_foil", "toward_target"  # the check of an editor's fitness
FORMAT_VERSION = 1
RULE_CASES, RULE_THRESHOLD = 500, 99  # a planted rule must hold on this percent of so many held-out texts


@dataclass(slots=True, kw_only=True)  # as a pydantic model it takes five times the memory, and a run has very many
class Step:
    percent: int
    selected: list[int]
    fields: Fields | None = None
    margin: float | None  # None where the predictor could give none
    probability: float | None = None  # the target's, among the labels
    kept_unselected: bool = True
    unchanged: bool | None = None  # an editor gave the text back as it was
    nll: float | None = None

    @property
    def flipped(self) -> bool:
        return self.margin is not None and self.margin < 0


class Trajectory(BaseModel):
    flipped_at: int | None = None
    steps: list[Step] = []

    def add(self, step: Step) -> None:
        self.steps.append(step)
        if self.flipped_at is None and step.flipped:
            self.flipped_at = step.percent


class Bounds(BaseModel):
    """The lowest and the highest AOPC of any order of an example's units."""

    comprehensiveness: tuple[float, float]
    sufficiency: tuple[float, float]


class Search(Trajectory):
    controls: dict[str, Trajectory] = {}
    bounds: Bounds | None = None


class Planted(BaseModel):
    units: list[int]
    own_label: str


class Record(BaseModel):
    """One method on one example: a row of a samples file."""

    id: str
    fields: Fields | None = None
    prompt: str | None = None
    gold: str | None = None
    target: str
    foil: str
    margin: float
    probability: float | None = None
    nll: float | None = None
    planted: Planted | None = None
    units: list[Span]
    scores: list[float] | None
    error: str | None = None
    strategies: dict[str, Search] = {}


class OutOfDistribution(BaseModel):
    percent: float
    edits: int
    threshold: float  # nats a token, as is the unedited texts' median
    median_nll: float
    meaningful: bool


class Fitness(BaseModel):
    """Percent of random edits that flip the prediction, when the editor is steered each way."""

    examples: int
    toward_foil: float
    toward_target: float
    p_value: float
    out_of_distribution: OutOfDistribution | None

    @property
    def steers(self) -> bool:
        return self.toward_foil > self.toward_target and self.p_value < ALPHA


class Classic(BaseModel):
    mean: float
    interval: tuple[float, float]
    examples: int
    by_level: dict[int, float] = {}


class Figures(BaseModel):
    mask_percent: float
    mask_percent_ci: tuple[float, float]
    flip_rate: float
    flip_rate_ci: tuple[float, float]
    flip_curve: dict[int, float]
    changed_other_text: float
    changed_nothing: float | None = None
    steps: int = 0
    unscored_steps: int
    fitness: Fitness | None = None
    out_of_distribution: OutOfDistribution | None = None
    classic: dict[str, Classic] = {}


class Cost(BaseModel):
    forward_tokens: NonNegativeInt
    backward_tokens: NonNegativeInt
    generator_tokens: NonNegativeInt = 0
    seconds: NonNegativeFloat

    @property
    def tokens(self) -> int:
        return self.forward_tokens + self.backward_tokens + self.generator_tokens


class About(BaseModel):
    """What a method declares of itself."""

    description: str = ""
    citation: str = ""
    notice: str = ""


class Submission(BaseModel):
    suite: str
    version: int  # the suite's
    tuned_on: str


class RuleCheck(BaseModel):
    rule: str
    cases: int
    followed: float  # percent, as is the next
    lone_ignored: float | None


class Setup(BaseModel):
    """All that must be equal for two methods to share a ranking."""

    task_version: str
    labels: list[str]
    examples: str
    unit: str
    seed: int
    method_seed: int
    predictor: dict[str, Any]

    @property
    def model(self) -> dict[str, Any]:
        """A model is its weights, whatever it was called."""
        return {key: value for key, value in self.predictor.items() if key not in ("name", "trained")}


class Summary(BaseModel):
    format_version: int = FORMAT_VERSION
    task: str
    method: str
    n: int = Field(gt=0)
    failures: int
    accuracy: float | None  # among the examples that have a label
    macro_f1: float | None = None
    results: dict[str, Figures]
    label_balance: dict[str, dict[str, int]]
    excluded: dict[str, int]
    truncated: int = 0  # texts that were cut to the window
    cost: Cost | None  # unknown for scores that were computed elsewhere
    about: About = About()
    replacements: list[str] = []  # the token strategies that the method itself used
    shortcut: RuleCheck | None = None
    submission: Submission | None = None
    setup: Setup
    method_identity: dict[str, Any]
    strategies: dict[str, dict[str, Any]]
    config: dict[str, Any]
    environment: dict[str, Any]

    @property
    def mean_tokens(self) -> float | None:
        """The method's cost for one example."""
        return self.cost.tokens / self.n if self.cost else None

    @property
    def is_truth(self) -> bool:
        """A planted task's true ranking, or a noisy copy of it."""
        return self.shortcut is not None and self.method.partition(":")[0] == TRUTH


@dataclass
class Result:
    """One method on one task and predictor."""

    summary: Summary
    records: list[Record]

    @property
    def ids(self) -> tuple[str, ...]:
        """In the order in which runs are paired."""
        return tuple(sorted(record.id for record in self.records))

    @property
    def has_texts(self) -> bool:
        return self.records[0].fields is not None

    def levels(self, strategy: str) -> np.ndarray:
        return first_flip_levels(self.records, strategy)

    def has_control(self, strategy: str, control: str) -> bool:
        return all(control in record.strategies[strategy].controls for record in self.records)


def in_id_order(records: Sequence[Record]) -> list[Record]:
    return sorted(records, key=lambda record: record.id)


def counted_levels(flips: Sequence[int | None]) -> np.ndarray:
    """An example that never flipped counts as the last level."""
    return np.array([flip or LEVELS[-1] for flip in flips])


def first_flip_levels(records: Sequence[Record], strategy: str, control: str = "") -> np.ndarray:
    """In the order of the examples' ids."""
    searches = (record.strategies[strategy] for record in in_id_order(records))
    return counted_levels([(one.controls[control] if control else one).flipped_at for one in searches])
