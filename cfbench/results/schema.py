"""The contents of result files.

A `Result` is one method's run on one task and predictor. It has a `Record` for each example, and a `Summary` with the
figures that scores.py and the measures compute from those records.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from cfbench.core.digests import digest
from cfbench.core.migration import FORMAT_VERSION
from cfbench.core.selection import DEFAULT_LEVELS, LEVELS, Levels
from cfbench.core.text import Content, Decision, Fields, Span, Texts, example_id
from cfbench.results.statistics import ALPHA, Estimate

BASELINE, TRUTH = "random", "truth"
PLACEBO, REVERSED, ORACLE = "placebo", "reversed", "oracle"
ALONE = "alone"  # the search behind sufficiency: the top units are kept, and all others are replaced
TOWARD_FOIL, TOWARD_TARGET = "toward_foil", "toward_target"  # the two directions of an editor's fitness check
ERASE = "erase"  # the strategy behind top-k drop and the linear datamodeling score
SAMPLE_ANSWERS = "answers"  # the key under which a predictor without weights is identified by its answers on the sample
# A predictor must follow a planted rule on at least RULE_THRESHOLD percent of RULE_CASES held-out texts.
RULE_CASES, RULE_THRESHOLD = 500, 99

# The versions of what a result means. Raise one when a change gives other figures for the same settings, and only for
# the runs that it affects. Results record them, so that those from before and after the change never share a ranking.
GRADING_VERSION = 2  # of an answer's exact match and F1, which no ranking uses
UNIT_VERSIONS = {"sentence": 2}
STRATEGY_VERSIONS = {"neutral": 3}  # by kind
SENTENCE_SWAPS_VERSION = 2  # of `neutral` under --unit sentence, which takes other examples' sentences

RankingMetric = Literal["mask_percent", "drop"]
Finding = dict[str, Any]  # a flat row of a report, from which JSON, CSV, tables and figures are all made
Findings = dict[str, list[Finding]]  # a report's rows, by the name of their table


def _optional() -> Any:
    """Return a field that is left out of files while it is None."""
    return Field(default=None, exclude_if=lambda value: value is None)


def _flag() -> Any:
    """Return a field that is left out of files while it is False."""
    return Field(default=False, exclude_if=lambda is_set: not is_set)


@dataclass(slots=True, kw_only=True)  # a run has very many steps, and a pydantic model takes five times the memory
class Step:
    """One edit of an example at one level, and the prediction on the edited text."""

    percent: int  # the level: a percent of the units, or under --top-k a count of them
    selected: list[int]
    fields: Fields | None = None
    margin: float | None  # None if the predictor could not score the edited text
    probability: float | None = None  # of the target label, normalised over the labels
    kept_unselected: bool = True
    unchanged: bool | None = None  # whether the editor returned the original text
    nll: float | None = None
    # Only for an answer: whether greedy decoding wrote it before the edit, and no longer does.
    answer_lost: Annotated[bool | None, Field(exclude_if=lambda lost: lost is None)] = None

    @property
    def flipped(self) -> bool:
        return self.margin is not None and self.margin < 0 if self.answer_lost is None else self.answer_lost


class Trajectory(BaseModel):
    """The edits of one example at increasing levels, and the first level that flipped the prediction."""

    flipped_at: int | None = None
    steps: list[Step] = []

    def add(self, *steps: Step) -> None:
        """Add the edits of the next level. Several flip if their mean margin is negative, or most lose the answer."""
        self.steps += steps
        margins = [step.margin for step in steps if step.margin is not None]
        lost = [step.answer_lost for step in steps if step.answer_lost is not None]
        if self.flipped_at is None and (fmean(lost) > 0.5 if lost else margins and fmean(margins) < 0):
            self.flipped_at = steps[0].percent

    def margins(self) -> tuple[list[int], list[float | None]]:
        """Return the level of each edit, and the margin after each."""
        return [step.percent for step in self.steps], [step.margin for step in self.steps]

    def by_level(self) -> dict[int, list[Step]]:
        """Return the edits of each level that was reached."""
        return {level: list(steps) for level, steps in groupby(self.steps, key=lambda step: step.percent)}


class Bounds(BaseModel):
    """The lowest and highest AOPC that any ordering of an example's units reaches."""

    comprehensiveness: tuple[float, float]
    sufficiency: tuple[float, float]


class Search(Trajectory):
    """A method's trajectory under one strategy, with those of its controls."""

    controls: dict[str, Trajectory] = Field(default_factory=dict)
    bounds: Bounds | None = None


class Planted(BaseModel):
    """The units that were planted in an example, and the label that the example had before."""

    units: list[int]
    own_label: str


class TwinUnits(BaseModel):
    """An example's words that a reader would pick for the target, by whether a twin predictor can still see them."""

    visible: list[int]  # indices of units
    muted: list[int]


class Choice(BaseModel):
    """A choice by the positions of its options, from 0. It stays when a record's texts are removed."""

    options: PositiveInt  # how many there are
    target: int
    foil: int
    gold: int | None


class GradedAnswer(BaseModel):
    """What is known of an answer. All but `gold` stays when a record's texts are removed."""

    digest: str = Field(pattern="^[0-9a-f]{16}$")  # of the example's id and the answer
    greedy: bool | None = _optional()  # only for a given answer: whether the model would write it by itself
    gold: list[str] | None = _optional()  # the right answers
    exact_match: bool | None = None
    f1: float | None = None
    is_cut: bool = _flag()  # the token limit ended it, and not the model
    is_regenerated: bool = _flag()  # its "probability" is its similarity to the answer that the model writes again


class StatementPlace(BaseModel):
    """Which sentence of its example's answer a record explains."""

    start: NonNegativeInt  # in the answer of the record's `fields`
    end: NonNegativeInt
    offset: NonNegativeInt = 0  # where that answer begins in the logged text
    tokens: NonNegativeInt
    without_sources: float  # its log-probability when every unit is deleted
    is_generated: bool = _flag()


class Deletions(BaseModel):
    """The random masks of the linear datamodeling score, and the margin when only a mask's units are kept."""

    masks: list[Annotated[str, Field(pattern="^([0-9a-f]{2})*$")]]  # see `packed` in measures/lds.py
    margins: list[float | None]

    @model_validator(mode="after")
    def _has_a_margin_for_each_mask(self) -> Self:
        if len(self.masks) != len(self.margins):
            raise ValueError("there must be one margin for each mask")
        return self


class Record(BaseModel):
    """One method's outcome on one example, or on one statement of its answer. It is one row of a samples file."""

    id: str
    fields: Fields | None = None
    prompt: str | None = None
    gold: str | None = None
    target: str
    foil: str  # "" for an answer
    margin: float  # for an answer, its log-probability
    probability: float | None = None
    output: float | None = _optional()  # the value of a head's single output
    nll: float | None = None
    planted: Planted | None = None
    twin: TwinUnits | None = _optional()
    choice: Choice | None = _optional()
    answer: GradedAnswer | None = _optional()
    statement: StatementPlace | None = _optional()
    is_truncated: bool = _flag()  # the text was cut to fit the window
    offsets: dict[str, int] | None = _optional()  # by field: how many characters were cut from its start
    evidence: list[int] | None = _optional()  # the units that touch what people marked
    lds: Deletions | None = _optional()
    units: list[Span]
    scores: list[float] | None
    error: str | None = None
    strategies: dict[str, Search] = {}

    @property
    def content(self) -> Content:
        """Its `fields` as parts, options and an answer. It is empty in a compact result."""
        return Content.from_fields(self.fields or {})

    @property
    def decision(self) -> Decision:
        return "answer" if self.answer else "choice" if self.choice else "label"

    @property
    def is_right(self) -> bool | None:
        """Whether the prediction is the gold one, or None if the example has none."""
        if self.answer:
            return self.answer.exact_match
        return None if self.gold is None else self.gold == self.target

    @property
    def can_flip(self) -> bool:
        """False for a given answer that the model would not write even before any edit, and for a statement."""
        return not (self.statement or (self.answer and self.answer.greedy is False))

    @property
    def by_similarity(self) -> bool:
        return bool(self.answer and self.answer.is_regenerated)

    @property
    def textless(self) -> tuple[str, str, str | None]:
        """The target, foil and gold as a record without texts has them. Options and answers are the data set's text."""
        if self.answer:
            return f"answer {self.answer.digest}", "", None
        if not (choice := self.choice):
            return self.target, self.foil, self.gold
        gold = None if choice.gold is None else f"option {choice.gold + 1}"
        return f"option {choice.target + 1}", f"option {choice.foil + 1}", gold

    def trajectory(self, strategy: str, control: str = "") -> Trajectory:
        """Return the method's own search under the strategy, or that of a control."""
        search = self.strategies[strategy]
        return search.controls[control] if control else search

    def unit_ends(self) -> list[int]:
        return [unit.end for unit in self.units]

    def steps(self) -> list[Step]:
        """Return the edits of all searches and their controls."""
        searches = self.strategies.values()
        return [step for search in searches for one in (search, *search.controls.values()) for step in one.steps]


class OutOfDistribution(BaseModel):
    """The percent of edited texts that the predictor finds less likely than nearly all original texts."""

    percent: float
    edits: int
    threshold: float  # in nats per token
    median_nll: float  # of the original texts, in nats per token
    meaningful: bool


class Fitness(BaseModel):
    """The percent of random edits that flip the prediction when the editor aims at the foil, and at the target."""

    examples: int
    toward_foil: float
    toward_target: float
    p_value: float
    out_of_distribution: OutOfDistribution | None

    @property
    def steers(self) -> bool:
        return self.toward_foil > self.toward_target and self.p_value < ALPHA


class Mean(BaseModel):
    """A mean over the examples, with its 95% interval."""

    mean: float
    interval: tuple[float, float]

    def columns(self, name: str) -> Finding:
        return with_interval(name, (self.mean, self.interval))


class Classic(Mean):
    """One of the metrics in measures/aopc.py."""

    examples: int
    by_level: dict[int, float] = {}


class Datamodeling(Mean):
    """The linear datamodeling score."""

    masks: int  # for each example


class Plausibility(BaseModel):
    """The agreement of a method's scores with the evidence that people marked."""

    reciprocal_rank: Mean
    precision: Mean
    examples: int


class Figures(BaseModel):
    """A method's scores under one strategy. Those about flips count only the examples that can flip, if any can."""

    mask_percent: float | None  # the mean first-flip level; under --top-k it is a number of units
    mask_percent_ci: tuple[float, float] | None
    drop: float | None = None  # None unless every example was edited at every level
    drop_ci: tuple[float, float] | None = None
    flip_rate: float | None
    flip_rate_ci: tuple[float, float] | None
    flip_curve: dict[int, float]
    changed_other_text: float
    changed_nothing: float | None = None
    steps: int = 0
    unscored_steps: int
    fitness: Fitness | None = None
    out_of_distribution: OutOfDistribution | None = None
    classic: dict[str, Classic] = {}

    def score(self, metric: RankingMetric | Literal["flip_rate"]) -> Estimate:
        """Return the mean and interval of a metric. Both are None if it was not measured."""
        return Estimate(getattr(self, metric), getattr(self, f"{metric}_ci"))


class Cost(BaseModel):
    forward_tokens: NonNegativeInt
    backward_tokens: NonNegativeInt
    generator_tokens: NonNegativeInt = 0
    seconds: NonNegativeFloat

    @property
    def tokens(self) -> int:
        return self.forward_tokens + self.backward_tokens + self.generator_tokens


class About(BaseModel):
    """The description, citation and notice that a method declares."""

    description: str = ""
    citation: str = ""
    notice: str = ""
    blind: bool = False  # the method never asks the predictor, so it is a reference and not an explanation


class Submission(BaseModel):
    suite: str
    version: int  # of the suite
    tuned_on: str
    metric: RankingMetric = "mask_percent"  # the suite's


class RuleCheck(BaseModel):
    """How well a predictor follows a planted rule on held-out texts."""

    rule: str
    cases: int
    followed: float  # the percent of predictions that follow the rule
    lone_ignored: float | None  # the percent of predictions that don't change when only one word of a pair is planted


class Setup(BaseModel):
    """The settings that must be equal for two methods to share a ranking."""

    task_version: str
    labels: list[str]
    examples: str
    unit: str
    seed: int
    method_seed: int
    predictor: dict[str, Any]
    levels: tuple[int, ...] = LEVELS
    top_k: bool = False  # the levels are counts and not percents
    decision: Decision = "label"
    versions: dict[str, int] = {}  # see `setup_versions`; this release's if none are given
    # Its name in folders, pages and marks, which it gets when it is first stored. It is never computed again, so it
    # outlasts any change of these fields. Results pair by `content`, and not by this.
    id: str = Field(default="", pattern="^[0-9a-f]*$")

    def model_post_init(self, _context: Any) -> None:
        self.versions = self.versions or self.current_versions

    @property
    def current_versions(self) -> dict[str, int]:
        return setup_versions(self.unit, self.decision, self.predictor)

    @property
    def by_statement(self) -> bool:
        return "statements" in self.predictor

    @property
    def by_similarity(self) -> bool:
        """Whether answers were written again and compared as texts. That score is never pooled with any other."""
        return self.predictor.get("score") == "similarity"

    @property
    def selection(self) -> Levels:
        return Levels(self.levels, self.top_k)

    @property
    def model(self) -> dict[str, Any]:
        """The predictor's identity without its name, so that the same weights match under any name."""
        return {key: value for key, value in self.predictor.items() if key not in ("name", "trained")}

    @property
    def content(self) -> dict[str, Any]:
        """What is compared to tell whether two set-ups are the same."""
        return self.model_dump(exclude={"id"}) | {"predictor": self.model}

    def id_on(self, task: str) -> str:
        """Return its id, or the one that it would get."""
        return self.id or digest(task, self.content)[:8]


def setup_versions(unit: str, decision: str, predictor: Mapping[str, Any]) -> dict[str, int]:
    """Return this release's versions of a set-up's units, and of how its predictor is asked."""
    ends_openly = re.search(r"([\s(\[{]|[^\x00-\x7f])\Z", predictor.get("prompt") or "")
    is_continued = decision != "label" and (predictor.get("prompt_style") == "chat" or ends_openly)
    may_have_unknowns = predictor.get("family") == "encoder-decoder"  # characters that its vocabulary lacks
    return {"unit": UNIT_VERSIONS.get(unit, 1), "predictor": 2 if is_continued or may_have_unknowns else 1}


def strategy_version(identity: Mapping[str, Any]) -> int:
    return SENTENCE_SWAPS_VERSION if "donors" in identity else STRATEGY_VERSIONS.get(identity.get("kind", ""), 1)


def is_current(strategy: Mapping[str, Any]) -> bool:
    """Whether a stored strategy has the version that this release computes."""
    return bool(strategy["version"] == strategy_version(strategy))


def version_changes(first: Mapping[str, int], second: Mapping[str, int]) -> Iterator[str]:
    """Name what has another version in two set-ups."""
    names = {"unit": "the splitting of texts into units", "predictor": "the reading of prompts and answers"}
    return (name for key, name in names.items() if first.get(key) != second.get(key))


class Summary(BaseModel):
    """The contents of a summary file: a method's figures, and everything that identifies its run."""

    format_version: int = FORMAT_VERSION
    task: str
    method: str
    compact: bool = False  # its samples are in the compact form (see files.py)
    n: int = Field(gt=0)
    failures: int
    accuracy: float | None  # among the examples that have a label
    macro_f1: float | None = None
    # For choices and answers; see `scores.Quality`.
    chance: float | None = _optional()
    exact_match: float | None = _optional()
    f1: float | None = _optional()
    greedy_share: float | None = _optional()
    grading_version: int = GRADING_VERSION
    results: dict[str, Figures]
    top_k_drop: dict[int, Mean] | None = _optional()  # by k
    lds: Datamodeling | None = _optional()
    plausibility: Plausibility | None = _optional()
    ood_model: dict[str, Any] | None = _optional()  # the model that gave the likelihoods, if the predictor did not
    label_balance: dict[str, dict[str, int]]
    excluded: dict[str, int]
    truncated: int = 0  # the number of texts that were cut to fit the context window
    cost: Cost | None  # unknown for scores that were computed elsewhere
    fit_cost: Cost | None = None  # of fitting the method, which is paid once and is no part of `cost`
    input_tokens: PositiveInt | None = _optional()  # of all examples together, which is the cost of one pass over them
    about: About = About()
    replacements: list[str] = []  # the token strategies that the method itself used
    shortcut: RuleCheck | None = None
    submission: Submission | None = None
    metric: RankingMetric = "mask_percent"  # what the run was asked to rank by
    by_flips: list[str] = []  # the strategies that are ranked by mask % all the same
    # By strategy: the time of one edit and its score. It is absent where the cache already had some of the edits.
    step_seconds: dict[str, NonNegativeFloat] = {}
    planned_sizes: list[int] = []  # with --until-settled: the sample sizes at which the run could have stopped
    setup: Setup
    method_identity: dict[str, Any]
    strategies: dict[str, dict[str, Any]]
    config: dict[str, Any]
    environment: dict[str, Any]

    def metric_of(self, strategy: str) -> RankingMetric:
        """Return what the strategy is ranked by. No entry may change that for its suite."""
        if self.submission:
            return self.submission.metric
        return "mask_percent" if strategy in self.by_flips else self.metric

    @property
    def mean_tokens(self) -> float | None:
        """The method's mean cost per example, or None if it is unknown."""
        return self.cost.tokens / self.n if self.cost else None

    @property
    def passes(self) -> float | None:
        """The method's cost in passes over an example, forward or backward, or None if it is unknown."""
        return self.cost.tokens / self.input_tokens if self.cost and self.input_tokens else None

    @property
    def can_flip(self) -> int:
        """The number of examples that the figures about flips count."""
        if self.setup.by_statement:
            return 0
        return self.n if self.greedy_share is None else round(self.greedy_share * self.n)

    @property
    def is_blind(self) -> bool:
        """Whether it is a blind baseline other than `random`."""
        return self.about.blind and self.method != BASELINE

    def uses(self, strategy: str) -> bool:
        """Return whether the method itself perturbs texts with this strategy, under any name.

        For example, `pad` and `mask` both use the mean embedding if the tokenizer has neither token.
        """
        stand_ins = self.setup.predictor.get("stand_ins", {})
        return stand_ins.get(strategy, strategy) in {stand_ins.get(name, name) for name in self.replacements}

    @property
    def is_twin(self) -> bool:
        return "twin" in self.setup.predictor

    @property
    def is_truth(self) -> bool:
        """Whether this is a planted task's true ranking, or a noisy copy of it."""
        return self.shortcut is not None and self.method.partition(":")[0] == TRUTH


@dataclass
class Result:
    """One method's run on one task and predictor."""

    summary: Summary
    records: list[Record]

    @property
    def ids(self) -> tuple[str, ...]:
        """The examples' ids, sorted. Runs are paired in this order."""
        return tuple(sorted({example_id(record.id) for record in self.records}))

    @property
    def has_texts(self) -> bool:
        return self.records[0].fields is not None

    @property
    def fingerprints(self) -> np.ndarray:
        """Two hashes of each example, in the order of `ids`, for telling whether two samples mean the same by an id.

        The first covers its label and units, and the prediction of a predictor that is known only by its answers. The
        second covers its texts, and is 0 if the result holds none. They can be compared only within one process.
        """
        by_answers, hashes = SAMPLE_ANSWERS in self.summary.setup.predictor, []
        for record, *_ in by_example(self.records):
            answer = (record.target, round(record.probability or 0, 3)) if by_answers else None
            texts = hash(tuple(record.fields.items())) if record.fields else 0
            hashes.append((hash((record.textless[2], answer, *record.unit_ends())), texts))
        return np.array(hashes)

    def flips(self, strategy: str, control: str = "") -> np.ndarray:
        """Return each example's first-flip level under the strategy or one of its controls, in the order of `ids`.

        It is 0 for an example that never flipped, and NaN for one that can't flip.
        """
        flips = []
        for record, *_ in by_example(self.records):
            level = record.trajectory(strategy, control).flipped_at or 0
            flips.append(level if record.can_flip else np.nan)
        return np.array(flips)

    def levels(self, strategy: str, control: str = "") -> np.ndarray:
        """Return the `flips` as they are scored: an example that never flipped counts as the last level."""
        flips = self.flips(strategy, control)
        return np.where(flips == 0, self.summary.setup.levels[-1], flips)

    def drops(self, strategy: str, control: str = "") -> np.ndarray:
        """Return each example's drop under the strategy, in the order of `ids`. It is NaN if a level was not run."""
        return margin_drops(self.records, strategy, self.summary.setup.selection, control)

    def losses(self, strategy: str, metric: RankingMetric) -> np.ndarray:
        """Return each example's value of the metric, in the order of `ids`, with the sign that makes lower better."""
        return -self.drops(strategy) if metric == "drop" else self.levels(strategy)

    def has_control(self, strategy: str, control: str) -> bool:
        return all(control in record.strategies[strategy].controls for record in self.records)


def in_id_order(records: Sequence[Record]) -> list[Record]:
    return sorted(records, key=lambda record: record.id)


def by_example(records: Sequence[Record]) -> list[list[Record]]:
    """Group the records in the order of their ids. An example has one, or one for each statement of its answer."""
    return [list(own) for _, own in groupby(in_id_order(records), lambda record: example_id(record.id))]


def example_means(records: Sequence[Record], values: Sequence[Any]) -> list[Any]:
    """Turn a value for each record into one for each example, since an answer's statements count as one."""
    if not records[0].statement:
        return list(values)
    found = {record.id: value for record, value in zip(records, values, strict=True)}
    return [np.mean([found[record.id] for record in own], axis=0).tolist() for own in by_example(records)]


def counted_levels(flips: Sequence[int | None], levels: Levels = DEFAULT_LEVELS) -> np.ndarray:
    """Return the levels as they are scored: an example that never flipped counts as the last level."""
    return np.array([flip or levels.values[-1] for flip in flips])


def drops_by_level(
    record: Record, strategy: str, levels: Levels = DEFAULT_LEVELS, control: str = ""
) -> list[float] | None:
    """Return the margin before the edits minus the mean margin after them at each level, or None if one was not run.

    A method that failed, and an edit that the predictor could not score, count as no change.
    """
    (reached, margins), before = record.trajectory(strategy, control).margins(), record.margin
    drops = [0.0 if margin is None else before - margin for margin in margins]
    if tuple(reached) == levels.values:  # the usual case, with one edit at each level
        return drops
    if record.scores is None and not drops:
        return [0.0] * len(levels.values)
    if len(set(reached)) < len(levels.values):
        return None
    return [fmean(drop for _, drop in edits) for _, edits in groupby(zip(reached, drops, strict=True), itemgetter(0))]


def margin_drops(
    records: Sequence[Record], strategy: str, levels: Levels = DEFAULT_LEVELS, control: str = ""
) -> np.ndarray:
    """Return each example's mean drop over the levels, sorted by id. It is NaN if a level was not run."""
    records = in_id_order(records)
    curves = (drops_by_level(record, strategy, levels, control) for record in records)
    drops = [np.nan if curve is None else math.fsum(curve) / len(curve) for curve in curves]
    return np.array(example_means(records, drops))


def with_interval(name: str, estimate: tuple[float | None, tuple[float, float] | None] | None) -> Finding:
    """Return a mean and its interval as the columns `name`, `name_low` and `name_high`."""
    mean, interval = estimate or (None, None)
    low, high = interval or (None, None)
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


# What a reader must know about one explained row: why it has no explanation, and what was cut or missing

CUT_TEXT = "the text was cut to fit the model's window"
CUT_ANSWER = "the answer was cut at the token limit (--max-new-tokens)"
_PLURALS = {
    CUT_TEXT: "texts were cut to fit the model's window",
    CUT_ANSWER: "answers were cut at the token limit (--max-new-tokens)",
}


def empty_fields(fixed: Texts) -> list[str]:
    """Name each fixed field that has no text, as in 'empty question'."""
    return [f"empty {name}" for name, text in fixed.items() if not text]


def cuts(record: Record) -> list[str]:
    return [CUT_TEXT] * record.is_truncated + [CUT_ANSWER] * bool(record.answer and record.answer.is_cut)


def row_note(record: Record) -> str | None:
    """Return the note that every interface shows with this record, or None if nothing is amiss."""
    if not record.target:
        return record.error
    remarks = [record.error and f"the method failed: {record.error}", *empty_fields(record.content.fixed)]
    return "; ".join(filter(None, [*remarks, *cuts(record)])) or None


def cut_summaries(counts: Counter[str], rows: int) -> list[str]:
    """Say how many of the rows have each of the `cuts`."""
    return [f"{count:,} of {rows:,} {_PLURALS[cut]}. Each has a note that says so." for cut, count in counts.items()]
