"""Methods ranked across tasks, by Borda's count."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from cfbench.analysis.answer import deciding_ranking
from cfbench.analysis.boards import Board, Entry, Ranking
from cfbench.analysis.comparisons import approximate_bands
from cfbench.results.schema import Result


class Standing(NamedTuple):
    method: str
    borda: float | None  # the mean percent of the other methods that it beats. None if it met none
    band: tuple[int, int] | None
    gain: float | None
    tokens: float | None
    entries: dict[str, Entry]  # by the id of each counted board that it is on
    results: list[Result]


def counted_boards(boards: Sequence[Board]) -> list[Board]:
    """One for each task and predictor: with other weights or samples, the same few methods would count again."""
    by_size = sorted(boards, key=lambda board: (len(board.summaries), board.summaries[0].n))
    largest = {(board.task, board.predictor): board.id for board in by_size}
    return [board for board in boards if board.id in largest.values()]


def overall(boards: Sequence[Board]) -> list[Standing]:
    """Best first, each board under its deciding ranking."""
    counted = {board.id: deciding_ranking(board) for board in counted_boards(boards)}
    shares, bands = [_shares(ranking) for ranking in counted.values()], _bands(list(counted.values()))
    results, gains = defaultdict(list), defaultdict[str, list[float]](list)
    for board in boards:
        strategy = deciding_ranking(board).strategy
        for ranking in (ranking for ranking in board.rankings if ranking.strategy == strategy):
            for entry in ranking.entries:
                results[entry.method].append(ranking.results[entry.method])
                gains[entry.method] += [entry.against_baseline.differences.mean()] if entry.against_baseline else []
    standings = []
    for method, own in results.items():
        costs = [one.summary.cost.tokens / one.summary.n for one in own if one.summary.cost]
        counts = [one[method] for one in shares if method in one]
        borda, gain, tokens = (fmean(values) if values else None for values in (counts, gains[method], costs))
        entries = {id_: found for id_, ranking in counted.items() if (found := ranking.entry(method))}
        standings.append(Standing(method, borda, bands[method] if counts else None, gain, tokens, entries, own))
    return sorted(standings, key=lambda one: (one.borda is None, -(one.borda or 0), -(one.gain or 0), one.method))


def _shares(ranking: Ranking) -> dict[str, float]:
    """The percent of the others that each method beats, with ties as half."""
    totals = {method: int(levels.sum()) for method, levels in ranking.levels.items()}
    ordered, others = sorted(totals.values()), len(totals) - 1
    ahead = {method: (bisect_left(ordered, own) + bisect_right(ordered, own) - 1) / 2 for method, own in totals.items()}
    return {method: 100 * (1 - count / others) for method, count in ahead.items() if others}


def _bands(rankings: Sequence[Ranking]) -> dict[str, tuple[int, int]]:
    if len(rankings) == 1:
        return {entry.method: (entry.rank, entry.worst_rank) for entry in rankings[0].entries}
    samples = defaultdict(list)
    for ranking in rankings:
        samples[next(iter(ranking.results.values())).ids].append(ranking.levels)
    return approximate_bands(list(samples.values()))
