"""Results arranged for comparison: a `Board` for each set-up, with a `Ranking` of the methods for each strategy.

Set-ups that differ only in their samples share a board, so a board's methods may have different numbers of examples.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cfbench.config.profile import NEUTRAL
from cfbench.core.console import warn
from cfbench.core.digests import digest
from cfbench.core.errors import UserError
from cfbench.core.selection import DEFAULT_LEVELS, Levels
from cfbench.core.text import Decision, example_id
from cfbench.results.comparisons import AllPairs, Comparison, adjusted_means, compare, comparison_columns
from cfbench.results.files import conflict, joined
from cfbench.results.measure import Failure, Measure, measures
from cfbench.results.schema import (
    BASELINE,
    ORACLE,
    SAMPLE_ANSWERS,
    Figures,
    Finding,
    RankingMetric,
    Record,
    Result,
    Summary,
    with_interval,
)
from cfbench.results.scores import Quality, Score, describe_window, level_name
from cfbench.results.statistics import Estimate

Sample = list[Result]  # the results of one set-up, which have the same examples
NO_BOARDS = "These results hold only true rankings, which are never ranked. Give the whole folder."


class RankedMethod(NamedTuple):
    """A method's place in a ranking. Every table and file of the ranking is made from its `row`."""

    summary: Summary
    figures: Figures
    rank: int  # its best possible rank, shared by methods that are not significantly different
    worst_rank: int
    adjusted_mean: float  # its mean score on all the ranking's examples, estimated for those that it did not run
    against_baseline: Comparison | None  # None for the baseline itself, or if the baseline was not run
    against_blind: Comparison | None  # against the best blind baseline; None for the references, or if none was run
    ranking: "Ranking"

    @property
    def method(self) -> str:
        return self.summary.method

    @property
    def score(self) -> Estimate:
        """By the ranking's metric, on the method's own examples."""
        return self.figures.score(self.ranking.score.metric)

    @property
    def is_estimated(self) -> bool:
        """Whether it lacks any of the ranking's examples."""
        return self.summary.n < len(self.ranking.ids)

    @property
    def is_own_perturbation(self) -> bool:
        return self.summary.uses(self.ranking.strategy)

    def row(self, is_brief: bool = False) -> Finding:
        """With `is_brief`, the gain over the baseline lacks the interval and plain p-value, which pages don't show."""
        ranking, figures, versus = self.ranking, self.figures, self.against_blind
        return {
            "method": self.method,
            "rank": self.rank,
            "worst_rank": self.worst_rank,
            **with_interval("mask_percent", None if ranking.without_mask_percent else figures.score("mask_percent")),
            **with_interval("flip_rate", figures.score("flip_rate")),
            **comparison_columns(self.against_baseline, is_brief),
            "own_perturbation": self.is_own_perturbation,
            "uninformative": ranking.uninformative,
            "examples": self.summary.n,
            "failures": self.summary.failures,
            "tokens": self.summary.mean_tokens,
            "passes": self.summary.passes,
            **with_interval("drop", figures.score("drop")),
            "blind": self.summary.is_blind,
            **with_interval("gain_over_blind", versus.gain if versus else None),
            "p_over_blind": versus.p_value if versus else None,
            **ranking.score.columns,
        }


@dataclass(frozen=True, eq=False)
class Ranking:
    """The methods of one board, ranked under one strategy."""

    title: str  # the strategy's name, with a digest if the board has two editors of that name
    strategy: str
    results: dict[str, Result]  # by method
    truths: dict[str, Result]  # a planted task's true ranking and its copies, which are never ranked
    wants_drop: bool = False

    @property
    def _runs(self) -> list[Result]:
        return [*self.results.values(), *self.truths.values()]

    @cached_property
    def largest(self) -> Result:
        """A result with the most examples."""
        return max(self._runs, key=lambda result: result.summary.n)

    @property
    def identity(self) -> dict[str, Any]:
        return self.largest.summary.strategies[self.strategy]

    @property
    def is_editor(self) -> bool:
        return "model" in self.identity or self.identity.get("kind") == NEUTRAL

    @property
    def steers(self) -> bool:
        """Whether an editor rewrites toward a label. Only such an editor has a fitness check and a placebo."""
        return self.is_editor and self.identity.get("kind") != NEUTRAL

    @property
    def description(self) -> str:
        if self.steers:
            return "{kind} editor on {model}, {decoding}, guidance {guidance:g}".format_map(self.identity)
        if self.is_editor:
            repeats = f", {edits} edits at each level" if (edits := self.identity.get("edits", 1)) > 1 else ""
            what = (
                f"neutral editor on {model}" if (model := self.identity.get("model")) else "other examples' sentences"
            )
            aim = "label" if self.decision == "label" else "answer"
            return f"{what}, not steered toward any {aim}{repeats}"
        return f"stand-in: {self.identity['stand_in']}" if "stand_in" in self.identity else ""

    @property
    def selection(self) -> Levels:
        return self.largest.summary.setup.selection

    @property
    def decision(self) -> Decision:
        return self.largest.summary.setup.decision

    @cached_property
    def without_mask_percent(self) -> str:
        """Why the first-flip levels can't rank the methods, or "" if they can."""
        if any(run.summary.results[self.strategy].mask_percent is None for run in self.results.values()):
            return "the model would write none of the given answers by itself, so none can flip"
        return "there is only one level" if len(self.selection.values) == 1 else ""

    @cached_property
    def lacking_drops(self) -> list[str]:
        """The methods that keep this ranking from using drop, if it should."""
        lacking = [method for method, run in self.results.items() if run.summary.results[self.strategy].drop is None]
        return lacking if self.wants_drop or self.without_mask_percent else []

    @cached_property
    def score(self) -> Score:
        by_drop = (self.wants_drop or self.without_mask_percent) and not self.lacking_drops
        metric: RankingMetric = "drop" if by_drop else "mask_percent"
        return Score(metric, self.selection.are_counts, metric == "drop" and self.largest.summary.setup.by_similarity)

    @cached_property
    def _samples(self) -> list[Result]:
        """One result for each different sample."""
        return list({result.summary.setup.examples: result for result in reversed(self._runs)}.values())

    @property
    def has_unequal_samples(self) -> bool:
        return len(self._samples) > 1

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """The examples that any method has, sorted."""
        return tuple(sorted({id_ for result in self._samples for id_ in result.ids}))

    @property
    def examples(self) -> list[Record]:
        """A record of each example, in the order of `ids`, for what does not depend on the method."""
        by_id = {example_id(record.id): record for result in self._samples for record in result.records}
        return [by_id[id_] for id_ in self.ids]

    def aligned(self, result: Result, values: np.ndarray) -> np.ndarray:
        """Move a result's values from the order of its own ids to that of `ids`, with NaN for those it lacks."""
        if len(values) == len(self.ids):
            return values
        spread, own = np.full(len(self.ids), np.nan), set(result.ids)
        spread[[id_ in own for id_ in self.ids]] = values
        return spread

    @cached_property
    def levels(self) -> dict[str, np.ndarray]:
        """Each method's first-flip levels, in the order of `ids`."""
        return self.losses_by("mask_percent")

    @cached_property
    def losses(self) -> dict[str, np.ndarray]:
        """Each method's values of the ranking's metric, in the order of `ids`, signed so that lower is better."""
        return self.losses_by(self.score.metric)

    def losses_by(self, metric: RankingMetric) -> dict[str, np.ndarray]:
        return {method: self.aligned(run, run.losses(self.strategy, metric)) for method, run in self.results.items()}

    def mean_gain(self, method: str, other: str) -> float:
        """Return how far the method is ahead of the other, on the examples that both have."""
        return float(np.nanmean(self.losses[other] - self.losses[method]))

    def shared(self, method: str, other: str) -> int:
        """Return the number of examples that both methods have."""
        return int(np.isfinite(self.losses[method] + self.losses[other]).sum())

    def shared_score(self, method: str, other: str) -> float:
        """Return the method's score on the examples that both have."""
        own = self.losses[method]
        return self.score.sign * float(own[np.isfinite(own + self.losses[other])].mean())

    def control_levels(self, result: Result, control: str) -> np.ndarray:
        return self.aligned(result, result.levels(self.strategy, control))

    @cached_property
    def tests(self) -> AllPairs:
        return AllPairs(self.losses, sorted({n for run in self.results.values() for n in run.summary.planned_sizes}))

    def is_reference(self, method: str) -> bool:
        """Return whether the method is `random` or a blind baseline. These are ranked, but never recommended."""
        return method == BASELINE or self.results[method].summary.about.blind

    @cached_property
    def best_blind(self) -> str | None:
        return next((method for method in self.tests.order if method != BASELINE and self.is_reference(method)), None)

    @property
    def beats_blind(self) -> bool | None:
        """Whether any method is significantly better than the best blind baseline. It is None without both."""
        gains = [entry.against_blind for entry in self.entries if entry.against_blind]
        return any(gain.is_better for gain in gains) if gains else None

    @cached_property
    def entries(self) -> list[RankedMethod]:
        """The ranked methods, best first."""
        gains, over_blind = self.tests.against(BASELINE), self.tests.against(self.best_blind)
        means = adjusted_means(self.losses)
        return [
            RankedMethod(
                self.results[method].summary,
                self.results[method].summary.results[self.strategy],
                *self.tests.bands[method],
                adjusted_mean=self.score.sign * means[method],
                against_baseline=gains.get(method),
                against_blind=None if self.is_reference(method) else over_blind.get(method),
                ranking=self,
            )
            for method in self.tests.order
        ]

    def entry(self, method: str) -> RankedMethod | None:
        return self.entries[self.tests.order.index(method)] if method in self.results else None

    @cached_property
    def failures(self) -> list[Failure]:
        """The checks of the set-up that fail."""
        return [failure for measure in measures() if (failure := measure.failure(self))]

    @cached_property
    def oracle_run(self) -> Result | None:
        """The largest result with the oracle control, whose outcome is the same for all methods."""
        runs = (run for run in self.results.values() if run.has_control(self.strategy, ORACLE))
        return max(runs, key=lambda run: run.summary.n, default=None)

    @cached_property
    def oracle_losses(self) -> np.ndarray | None:
        """The oracle's drops with the sign of `losses`, or None unless it ran every level of every example."""
        if not (self.oracle_run and self.score.is_drop):
            return None
        losses = self.aligned(self.oracle_run, -self.oracle_run.drops(self.strategy, ORACLE))
        return losses if np.isfinite(losses).all() else None

    @property
    def oracle_drop(self) -> float | None:
        return None if self.oracle_losses is None else -float(self.oracle_losses.mean())

    def oracle_against(self, method: str) -> Comparison | None:
        """Compare first-flip levels."""
        if self.oracle_run is None or method not in self.levels or self.without_mask_percent:
            return None
        levels = {"": self.control_levels(self.oracle_run, ORACLE), method: self.levels[method]}
        return compare(levels, [("", method)])[0]

    @cached_property
    def uninformative(self) -> bool | None:
        """Whether even the oracle fails to beat the baseline. It is None under drop, or if either was not run."""
        comparison = None if self.score.is_drop else self.oracle_against(BASELINE)
        return None if comparison is None else not comparison.is_better


@dataclass(frozen=True)
class Board:
    """All results whose set-ups are equal, or differ only in their samples."""

    id: str
    summaries: list[Summary]  # one for each method, in the order of the first ranking
    rankings: list[Ranking]  # those by drop first; then `neutral`, the other editors and the token strategies
    _rows: dict[str, list[Finding]] = field(default_factory=dict, init=False)

    def rows_of(self, measure: Measure) -> list[Finding]:
        """Return the measure's rows on this board. They are computed once."""
        if measure.name not in self._rows:
            self._rows[measure.name] = list(measure.rows(self))
        return self._rows[measure.name]

    def results_with(self, is_measured: Callable[[Summary], object]) -> list[Result]:
        """Return each method's largest result in which something is measured, in the board's order."""
        runs = [run for ranking in self.rankings for run in ranking.results.values() if is_measured(run.summary)]
        largest = {run.summary.method: run for run in sorted(runs, key=lambda run: run.summary.n)}
        return [largest[one.method] for one in self.summaries if one.method in largest]

    @property
    def largest(self) -> Summary:
        """A summary with the most examples."""
        return max(self.summaries, key=lambda summary: summary.n)

    @property
    def sample_sizes(self) -> str:
        """The number of examples, or their range if the methods differ in it."""
        sizes = sorted({run.summary.n for ranking in self.rankings for run in ranking.results.values()})
        return f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else str(sizes[0])

    @property
    def score(self) -> Score:
        return deciding_ranking(self).score

    @property
    def decision(self) -> Decision:
        return self.summaries[0].setup.decision

    @property
    def task(self) -> str:
        return self.summaries[0].task

    @property
    def predictor(self) -> str:
        return self.summaries[0].setup.predictor["name"]

    @property
    def columns(self) -> Finding:
        """The columns that identify this board in a report row."""
        return {"task": self.task, "predictor": self.predictor, "setup": self.id}

    @property
    def title(self) -> str:
        return f"{self.task} · {self.predictor}"

    @property
    def caption(self) -> str:
        first = self.largest
        predictor = first.setup.predictor
        prompt = f", {predictor['prompt_style']} prompt" if "prompt_style" in predictor else ""
        window = f" ({', '.join(phrases)})" if (phrases := describe_window(first)) else ""
        unit = "" if first.setup.unit == "token" else f" in {first.setup.unit}s"
        *lower, last = first.setup.levels
        levels = (", levels " if lower else ", level ") + "/".join(
            [*map(str, lower), level_name(last, first.setup.top_k)]
        )
        return (
            f"{self.sample_sizes} examples{unit}{window}{levels if first.setup.selection != DEFAULT_LEVELS else ''}, "
            f"seed {first.setup.seed}, {Quality.of(first)}{prompt}, "
            f"{predictor['dtype']}, set-up {self.id}"
        )

    @property
    def data_description(self) -> str:
        return self.summaries[0].config.get("task", {}).get("description", "")


def make_boards(
    results: Sequence[Result], metric: RankingMetric | None = None, strategies: Collection[str] = ()
) -> list[Board]:
    """Arrange results on boards, with all their strategies or only the named ones.

    Without `metric`, a strategy is ranked by drop if any of its results was run with that metric. With "drop", the
    strategies that have none are left out. Results that are only true rankings get no board.
    """
    boards = [_board(id_, runs, metric, strategies) for id_, runs in comparable_groups(results).items()]
    boards = [board for board in boards if board.rankings]
    return sorted(boards, key=lambda board: (board.task, board.predictor, board.summaries[0].setup.seed, board.id))


def how_to_get_drops(methods: Sequence[str]) -> str:
    named = ", ".join(methods[:3]) + (f" and {len(methods) - 3} more" if len(methods) > 3 else "")
    return (
        f"Drop needs edits at every level, which the results of {named} lack. Repeat their 'cfbench evaluate' with "
        "--metric drop, which reuses the cached work."
    )


def _board(id_: str, results: list[Result], metric: RankingMetric | None, strategies: Collection[str]) -> Board:
    # Editors that share a name but differ in weights or settings count as different strategies.
    columns: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        for strategy, identity in result.summary.strategies.items():
            if not strategies or strategy in strategies:
                columns[strategy, digest(identity)[:6]].append(result)
    names = [strategy for strategy, _ in columns]
    rankings = []
    for (strategy, variant), runs in columns.items():
        title = f"{strategy} ({variant})" if names.count(strategy) > 1 else strategy
        wants_drop = "drop" in ([metric] if metric else [run.summary.metric_of(strategy) for run in runs])
        if (ranking := _ranking(title, strategy, runs, wants_drop)).results:
            rankings.append(ranking)
    rankings.sort(key=lambda ranking: (not ranking.wants_drop, not ranking.is_editor, ranking.steers))
    unfit = [ranking for ranking in rankings if (metric or ranking.without_mask_percent) and ranking.lacking_drops]
    rankings = [ranking for ranking in rankings if ranking not in unfit]
    if unfit:
        where, titles = f"{results[0].summary.task} (set-up {id_})", ", ".join(ranking.title for ranking in unfit)
        fix = how_to_get_drops(list(dict.fromkeys(method for ranking in unfit for method in ranking.lacking_drops)))
        if metric != "drop" or not rankings:
            raise UserError(f"{where} can't be ranked by drop under {titles}. {fix}")
        warn(f"Leaving out {titles} on {where}. {fix}")
    shown = (run for runs in columns.values() for run in runs)
    summaries = {run.summary.method: run.summary for run in sorted(shown, key=lambda run: run.summary.n)}
    methods = dict.fromkeys(method for ranking in rankings for method in ranking.tests.order)
    return Board(id_, [summaries[method] for method in methods], rankings)


def _ranking(title: str, strategy: str, results: list[Result], wants_drop: bool) -> Ranking:
    """Build a ranking, in which each method counts once, with its largest sample.

    Several results of one method on that sample are merged, and refused if their flips differ.
    """
    by_method: dict[str, Result] = {}
    for result in sorted(results, key=lambda result: -result.summary.n):
        method = result.summary.method
        if (first := by_method.setdefault(method, result)) is result:
            continue
        if first.ids != result.ids:
            if first.summary.method_identity != result.summary.method_identity:
                warn(
                    f"On {first.summary.task} under {title}, {method} is ranked by its run on {first.summary.n} "
                    f"examples. Its run on {result.summary.n} has other code or options: rename one to rank both."
                )
        elif _flips(first, strategy) != _flips(result, strategy):
            raise UserError(
                f"There are two different results of '{method}' on {result.summary.task} under "
                f"{strategy} with the same set-up. Leave one out, or rename one method."
            )
        elif not conflict(first, result):  # each may have measured something else
            by_method[method] = joined(first, result)
    truths = {method: result for method, result in sorted(by_method.items()) if result.summary.is_truth}
    ranked = {method: result for method, result in sorted(by_method.items()) if method not in truths}
    return Ranking(title, strategy, ranked, truths, wants_drop)


def _flips(result: Result, strategy: str) -> dict[str, int | None]:
    return {record.id: record.strategies[strategy].flipped_at for record in result.records}


def deciding_ranking(board: Board) -> Ranking:
    """Return the ranking that recommendations and the overall table are based on.

    Among the rankings with at least half of the board's methods, those by drop come first, and then the editors'.
    Otherwise it is the largest ranking of any kind.
    """

    def merit(ranking: Ranking) -> tuple[bool, bool, int]:
        is_large = len(ranking.results) >= len(board.summaries) / 2
        return is_large and ranking.score.is_drop, is_large and ranking.is_editor, len(ranking.results)

    return max(board.rankings, key=merit)


# Which results share a board


def comparable_groups(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Return the results of each board by the board's id, which is the id of its first set-up.

    A suite's set-up comes first, and the others follow from the largest sample to the smallest.
    """
    by_content: dict[str, Sample] = defaultdict(list)
    for result in results:
        by_content[digest(result.summary.task, result.summary.setup.content)].append(result)
    samples: dict[str, Sample] = {}
    for key, sample in sorted(by_content.items()):
        named = min((not one.summary.submission, one.summary.setup.id_on(one.summary.task)) for one in sample)[1]
        samples[key if named in samples else named] = sample  # an edited file may hold another set-up's id
    families: dict[str, dict[str, list[Sample]]] = defaultdict(dict)
    for id_ in sorted(samples, key=lambda id_: (not _suites(samples[id_]), -samples[id_][0].summary.n, id_)):
        sample = samples[id_]
        if len({result.ids for result in sample}) > 1:
            raise UserError(f"The results of set-up {id_} hold different examples. Run the changed ones again.")
        boards = families[without_sample(sample[0].summary)]
        fitting = (board for board, members in boards.items() if not any(obstacle(sample, one) for one in members))
        boards.setdefault(next(fitting, id_), []).append(sample)
    return {
        id_: [result for sample in members for result in sample]
        for boards in families.values()
        for id_, members in boards.items()
    }


def without_sample(summary: Summary) -> str:
    """Return a digest of everything in a set-up that does not depend on which examples were drawn."""
    model = {key: value for key, value in summary.setup.model.items() if key != SAMPLE_ANSWERS}
    return digest(summary.task, summary.setup.model_dump(exclude={"id", "examples", "predictor"}), model)


def obstacle(sample: Sample, other: Sample) -> str:
    """Return why two samples of otherwise equal set-ups can't share a board, or "" if they can."""
    if _suites(sample) and _suites(other) and _suites(sample) != _suites(other):
        return "each belongs to a suite, whose sample is fixed"
    first, second = (max(results, key=lambda result: result.has_texts) for results in (sample, other))
    shared, ours, theirs = np.intersect1d(first.ids, second.ids, return_indices=True)
    if not len(shared):
        return "they share none"
    own, others = first.fingerprints[ours], second.fingerprints[theirs]
    differs = ((own != others) & (own != 0) & (others != 0)).any(1)
    return f"{shared[differs][0]} has another text, label or prediction in each" if differs.any() else ""


def _suites(sample: Sample) -> set[str]:
    return {result.summary.submission.suite for result in sample if result.summary.submission}
