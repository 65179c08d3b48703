"""Methods ranked across tasks, by Borda's count."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from cfbench.results.boards import Board, RankedMethod, Ranking, deciding_ranking
from cfbench.results.comparisons import approximate_bands
from cfbench.results.schema import Result


class Standing(NamedTuple):
    method: str
    borda: float | None  # the percent of the other methods that it beats. None if it met none
    band: tuple[int, int] | None
    gain: float | None
    tokens: float | None
    entries: dict[str, RankedMethod]  # by the id of each counted board that it is on
    results: list[Result]


def counted_boards(boards: Sequence[Board]) -> list[Board]:
    """One for each task and predictor: with other weights or samples, the same few methods would count again."""
    by_size = sorted(boards, key=lambda board: (len(board.summaries), board.summaries[0].n))
    largest = {(board.task, board.predictor): board.id for board in by_size}
    return [board for board in boards if board.id in largest.values()]


def overall(boards: Sequence[Board]) -> list[Standing]:
    """Best first, each board under its deciding ranking."""
    counted = {board.id: deciding_ranking(board) for board in counted_boards(boards)}
    borda, bands = _borda(list(counted.values())), _bands(list(counted.values()))
    results, gains = defaultdict(list), defaultdict[str, list[float]](list)
    for board in boards:
        strategy = deciding_ranking(board).strategy
        for ranking in (ranking for ranking in board.rankings if ranking.strategy == strategy):
            for entry in ranking.entries:
                results[entry.method].append(ranking.results[entry.method])
                gains[entry.method] += [entry.against_baseline.differences.mean()] if entry.against_baseline else []
    standings = []
    for method, own in results.items():
        costs = [tokens for one in own if (tokens := one.summary.mean_tokens) is not None]
        gain, tokens = (fmean(values) if values else None for values in (gains[method], costs))
        entries = {id_: found for id_, ranking in counted.items() if (found := ranking.entry(method))}
        standings.append(
            Standing(method, borda.get(method), bands[method] if method in borda else None, gain, tokens, entries, own)
        )
    return sorted(standings, key=lambda one: (one.borda is None, -(one.borda or 0), -(one.gain or 0), one.method))


def _borda(rankings: Sequence[Ranking]) -> dict[str, float]:
    """Each two methods are compared on the tasks that both ran on, so that none loses by meeting a strong field.

    Where all ran on all tasks, this is Borda's count as a percent of its most.
    """
    methods = list(dict.fromkeys(method for ranking in rankings for method in ranking.levels))
    wins, meetings = np.zeros((2, len(methods), len(methods)))
    for levels in (ranking.levels for ranking in rankings):
        totals = np.array([levels[method].sum() if method in levels else np.nan for method in methods], float)
        leads = np.sign(totals - totals[:, None])  # (method, rival), NaN where either is absent
        np.fill_diagonal(leads, np.nan)
        wins += np.nan_to_num((1 + leads) / 2)
        meetings += ~np.isnan(leads)
    return {
        method: 100 * fmean(won[met > 0] / met[met > 0])
        for method, won, met in zip(methods, wins, meetings, strict=True)
        if met.any()
    }


def _bands(rankings: Sequence[Ranking]) -> dict[str, tuple[int, int]]:
    if len(rankings) == 1:
        return {entry.method: (entry.rank, entry.worst_rank) for entry in rankings[0].entries}
    samples = defaultdict(list)
    for ranking in rankings:
        samples[next(iter(ranking.results.values())).ids].append(ranking.levels)
    return approximate_bands(list(samples.values()))
