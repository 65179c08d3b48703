"""Results arranged for comparison: a `Board` for each set-up, with a `Ranking` of the methods for each strategy."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cfbench.core.digests import digest
from cfbench.core.errors import UserError
from cfbench.results.comparisons import (
    Comparison,
    against,
    best_first,
    between,
    compare,
    rank_bands,
)
from cfbench.results.files import conflict, joined, setup_id
from cfbench.results.schema import (
    BASELINE,
    ORACLE,
    Figures,
    Finding,
    Fitness,
    Record,
    Result,
    Summary,
    first_flip_levels,
)

NO_BOARDS = "These results hold only true rankings, which are never ranked. Give the whole folder."


@dataclass(frozen=True)
class RankedMethod:
    method: str
    rank: int  # its best possible rank, shared by methods that are not significantly different
    worst_rank: int
    figures: Figures
    against_baseline: Comparison | None  # None for the baseline itself, or if the baseline was not run
    is_own_perturbation: bool  # the method itself uses the strategy that scores it


@dataclass(frozen=True)
class Ranking:
    """The methods of one set-up, ranked under one strategy."""

    title: str  # the strategy's name, with a digest if the board has two editors of that name
    strategy: str
    results: dict[str, Result]  # by method
    truths: dict[str, Result]  # a planted task's true ranking and its copies, which are never ranked

    @property
    def identity(self) -> dict[str, Any]:
        return next(iter((self.results | self.truths).values())).summary.strategies[self.strategy]

    @property
    def is_editor(self) -> bool:
        return "model" in self.identity

    @property
    def description(self) -> str:
        if self.is_editor:
            return "{kind} editor on {model}, {decoding}, guidance {guidance:g}".format_map(self.identity)
        return f"stand-in: {self.identity['stand_in']}" if "stand_in" in self.identity else ""

    @cached_property
    def levels(self) -> dict[str, np.ndarray]:
        return {method: result.levels(self.strategy) for method, result in self.results.items()}

    @cached_property
    def pairs(self) -> list[Comparison]:
        return between(self.levels)

    @cached_property
    def entries(self) -> list[RankedMethod]:
        """The ranked methods, best first."""
        methods, gains = best_first(self.levels), against(self.levels, BASELINE)
        bands = rank_bands(self.levels)
        entries = []
        for method in methods:
            summary = self.results[method].summary
            figures, is_own = summary.results[self.strategy], _uses(summary, self.strategy)
            entries.append(RankedMethod(method, *bands[method], figures, gains.get(method), is_own))
        return entries

    def entry(self, method: str) -> RankedMethod | None:
        return self._by_method.get(method)

    @cached_property
    def _by_method(self) -> dict[str, RankedMethod]:
        return {entry.method: entry for entry in self.entries}

    @property
    def fitness(self) -> Fitness | None:
        return next((entry.figures.fitness for entry in self.entries if entry.figures.fitness), None)

    @cached_property
    def oracle_records(self) -> list[Record] | None:
        """The records of any method that ran with the oracle control, whose outcome is the same for all methods."""
        return next((run.records for run in self.results.values() if run.has_control(self.strategy, ORACLE)), None)

    def oracle_against(self, method: str) -> Comparison | None:
        if self.oracle_records is None or method not in self.levels:
            return None
        levels = {"": first_flip_levels(self.oracle_records, self.strategy, ORACLE), method: self.levels[method]}
        return compare(levels, [("", method)])[0]

    @cached_property
    def uninformative(self) -> bool | None:
        """Whether even the oracle fails to beat the baseline. It is None if either of them was not run."""
        comparison = self.oracle_against(BASELINE)
        return None if comparison is None else not comparison.is_better


@dataclass(frozen=True)
class Board:
    """All results that share one set-up."""

    id: str
    summaries: list[Summary]  # one for each method, in the order of the first ranking
    rankings: list[Ranking]  # editors first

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
        first = self.summaries[0]
        predictor = first.setup.predictor
        prompt = f", {predictor['prompt_style']} prompt" if "prompt_style" in predictor else ""
        accuracy = "no labels" if first.accuracy is None else f"accuracy {first.accuracy:.1%}"
        unit = "" if first.setup.unit == "token" else f" in {first.setup.unit}s"
        return (
            f"{first.n} examples{unit}, seed {first.setup.seed}, {accuracy}{prompt}, "
            f"{predictor['dtype']}, set-up {self.id}"
        )

    @property
    def data_description(self) -> str:
        return self.summaries[0].config.get("task", {}).get("description", "")


def make_boards(results: Sequence[Result]) -> list[Board]:
    """Group results by set-up. A set-up that has only true rankings gets no board."""
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.summary.task, setup_id(result.summary.task, result.summary.setup)].append(result)
    boards = [_board(id_, runs) for (_, id_), runs in groups.items() if not all(run.summary.is_truth for run in runs)]
    return sorted(boards, key=lambda board: (board.task, board.predictor, board.summaries[0].setup.seed, board.id))


def _board(id_: str, results: list[Result]) -> Board:
    if len({result.ids for result in results}) > 1:
        raise UserError(f"The results of set-up {id_} hold different examples. Run the changed ones again.")
    # Editors that share a name but differ in weights or settings count as different strategies.
    columns: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        for strategy, identity in result.summary.strategies.items():
            columns[strategy, digest(identity)[:6]].append(result)
    names = [strategy for strategy, _ in columns]
    candidates = [
        _ranking(f"{strategy} ({variant})" if names.count(strategy) > 1 else strategy, strategy, runs)
        for (strategy, variant), runs in columns.items()
    ]
    rankings = sorted((ranking for ranking in candidates if ranking.results), key=lambda ranking: not ranking.is_editor)
    summaries = {result.summary.method: result.summary for result in results}
    methods = dict.fromkeys(method for ranking in rankings for method in best_first(ranking.levels))
    return Board(id_, [summaries[method] for method in methods], rankings)


def _ranking(title: str, strategy: str, results: list[Result]) -> Ranking:
    """Build a ranking. Several results of one method are merged, and refused if their flips differ."""
    by_method: dict[str, Result] = {}
    for result in results:
        first = by_method.setdefault(result.summary.method, result)
        if first is not result and _flips(first, strategy) != _flips(result, strategy):
            raise UserError(
                f"There are two different results of '{result.summary.method}' on {result.summary.task} under "
                f"{strategy} with the same set-up. Leave one out, or rename one method."
            )
        if first is not result and not conflict(first, result):  # each may have measured something else
            by_method[result.summary.method] = joined(first, result)
    truths = {method: result for method, result in sorted(by_method.items()) if result.summary.is_truth}
    return Ranking(title, strategy, {m: result for m, result in sorted(by_method.items()) if m not in truths}, truths)


def _flips(result: Result, strategy: str) -> dict[str, int | None]:
    return {record.id: record.strategies[strategy].flipped_at for record in result.records}


def _uses(summary: Summary, strategy: str) -> bool:
    """Return whether the method perturbs texts with this strategy, under any name.

    For example, `pad` and `mask` both use the mean embedding if the tokenizer has neither token.
    """
    stand_ins = summary.setup.predictor.get("stand_ins", {})
    return stand_ins.get(strategy, strategy) in {stand_ins.get(name, name) for name in summary.replacements}


def deciding_ranking(board: Board) -> Ranking:
    """Return the ranking that recommendations and the overall table are based on.

    This is the editor's ranking with the most methods, if it has at least half of the board's methods. Otherwise it is
    the largest ranking of any kind.
    """
    half = len(board.summaries) / 2
    return max(
        board.rankings, key=lambda ranking: (ranking.is_editor and len(ranking.results) >= half, len(ranking.results))
    )
