"""Results arranged for comparing: a board for each set-up, and on it a ranking for each strategy."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cfbench.core.digests import digest
from cfbench.core.errors import UserError
from cfbench.results.comparisons import (
    MOST_EXACT,
    Comparison,
    against,
    approximate_bands,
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
    rank: int  # the best that it may have: methods that can't be told apart share it
    worst_rank: int
    figures: Figures
    against_baseline: Comparison | None  # where that was run
    is_own_perturbation: bool  # the method itself uses the strategy that scores it


@dataclass(frozen=True)
class Ranking:
    title: str  # the strategy, with a digest where the board has two editors of that name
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
        """Best first."""
        methods, gains = best_first(self.levels), against(self.levels, BASELINE)
        bands = rank_bands(methods, self.pairs) if len(methods) <= MOST_EXACT else approximate_bands([[self.levels]])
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
        """Those of any method that ran beside it, since it is the same for all."""
        return next((own.records for own in self.results.values() if own.has_control(self.strategy, ORACLE)), None)

    def oracle_against(self, method: str) -> Comparison | None:
        if self.oracle_records is None or method not in self.levels:
            return None
        levels = {"": first_flip_levels(self.oracle_records, self.strategy, ORACLE), method: self.levels[method]}
        return compare(levels, [("", method)])[0]

    @cached_property
    def uninformative(self) -> bool | None:
        """None where the oracle or the baseline was not run."""
        comparison = self.oracle_against(BASELINE)
        return None if comparison is None else not comparison.is_better


@dataclass(frozen=True)
class Board:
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
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.summary.task, setup_id(result.summary.task, result.summary.setup)].append(result)
    boards = [_board(id_, own) for (_, id_), own in groups.items() if not all(one.summary.is_truth for one in own)]
    return sorted(boards, key=lambda board: (board.task, board.predictor, board.summaries[0].setup.seed, board.id))


def _board(id_: str, results: list[Result]) -> Board:
    if len({result.ids for result in results}) > 1:
        raise UserError(f"The results of set-up {id_} hold different examples. Run the changed ones again.")
    # Editors of one name but other weights or settings are different strategies.
    columns: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        for strategy, identity in result.summary.strategies.items():
            columns[strategy, digest(identity)[:6]].append(result)
    names = [strategy for strategy, _ in columns]
    found = [
        _ranking(f"{strategy} ({variant})" if names.count(strategy) > 1 else strategy, strategy, own)
        for (strategy, variant), own in columns.items()
    ]
    rankings = sorted((ranking for ranking in found if ranking.results), key=lambda ranking: not ranking.is_editor)
    summaries = {result.summary.method: result.summary for result in results}
    methods = dict.fromkeys(method for ranking in rankings for method in best_first(ranking.levels))
    return Board(id_, [summaries[method] for method in methods], rankings)


def _ranking(title: str, strategy: str, results: list[Result]) -> Ranking:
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
    """Under another name too: where a tokenizer has neither, `pad` and `mask` are both the mean embedding."""
    stand_ins = summary.setup.predictor.get("stand_ins", {})
    return stand_ins.get(strategy, strategy) in {stand_ins.get(name, name) for name in summary.replacements}


def deciding_ranking(board: Board) -> Ranking:
    """The editor's that most methods ran under, unless that is less than half of them."""
    half = len(board.summaries) / 2
    return max(board.rankings, key=lambda one: (one.is_editor and len(one.results) >= half, len(one.results)))
