"""The overall ranking of methods across the runs of a suite: their gains, rank bands and costs."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cfbench.results.boards import Board, RankedMethod, Ranking, deciding_ranking
from cfbench.results.comparisons import Losses, Wins, bands_in_order, means_over_runs, wins_over_runs
from cfbench.results.schema import BASELINE, Result
from cfbench.results.scores import PASSES, TOKENS, CostUnit


class Standing(NamedTuple):
    """A method's row in the overall ranking."""

    method: str
    band: tuple[int, int] | None  # None if it has too few runs, or shares none with another method
    gain: float | None  # over the baseline; in standard deviations if `is_standardised`
    costs: dict[str, float]  # by the name of each unit in which it is known
    entries: dict[str, RankedMethod]  # by board id, for each counted board that it is on
    results: list[Result]
    beats: set[str]  # the methods that it is significantly better than, over the counted boards

    @property
    def is_blind(self) -> bool:
        return self.results[0].summary.is_blind


def counted_boards(boards: Sequence[Board]) -> list[Board]:
    """Return the largest board of each task and predictor, so that repeats with other weights or samples count once."""
    by_size = sorted(boards, key=lambda board: (len(board.summaries), board.largest.n))
    largest = {(board.task, board.predictor): board.id for board in by_size}
    return [board for board in boards if board.id in largest.values()]


def is_standardised(boards: Sequence[Board]) -> bool:
    """Return whether each run's scores are divided by their standard deviation before the runs are combined.

    Margins have other scales in other models, and first-flip levels have other scales at other levels.
    """
    rankings = [ranking for board in boards for ranking in _contributing(board)]
    return any(ranking.score.is_drop for ranking in rankings) or len({ranking.selection for ranking in rankings}) > 1


def _contributing(board: Board) -> list[Ranking]:
    strategy = deciding_ranking(board).strategy
    return [ranking for ranking in board.rankings if ranking.strategy == strategy]


def overall(boards: Sequence[Board], min_runs: int = 1) -> list[Standing]:
    """Rank the methods across the boards, best first. Each counted board contributes its deciding ranking.

    A method on fewer than `min_runs` counted boards is still tested against the others, but gets no overall rank.
    """
    counted = {board.id: deciding_ranking(board) for board in counted_boards(boards)}
    runs = scaled_losses(boards)
    run_counts = Counter(method for losses in runs for method in losses)
    eligible = {method for method, count in run_counts.items() if count >= min_runs}
    ranked = {method for losses in runs if len(rivals := eligible & losses.keys()) > 1 for method in rivals}
    wins, means = _wins(list(counted.values()), runs), means_over_runs(runs)
    costs = {unit.name: _costs(boards, unit) for unit in (PASSES, TOKENS)}
    results = defaultdict(list)
    for ranking in (ranking for board in boards for ranking in _contributing(board)):
        for method, result in ranking.results.items():
            results[method].append(result)
    order = sorted(results, key=lambda method: (method not in ranked, means.get(method, np.inf), method))
    bands, standings = bands_in_order(wins, order[: len(ranked)]), []
    for method in order:
        gain = means[BASELINE] - means[method] if {BASELINE, method} <= means.keys() else None
        entries = {id_: entry for id_, ranking in counted.items() if (entry := ranking.entry(method))}
        own, beats = results[method], wins.get(method, set())
        cost = {unit: by_method[method] for unit, by_method in costs.items() if method in by_method}
        standings.append(Standing(method, bands.get(method), gain, cost, entries, own, beats))
    return standings


def scaled_losses(boards: Sequence[Board]) -> list[Losses]:
    """Return the losses of each counted board, on one scale."""
    runs, standardised = [deciding_ranking(board).losses for board in counted_boards(boards)], is_standardised(boards)
    scales = [_spread(losses) if standardised else 1 for losses in runs]
    return [{method: own / scale for method, own in run.items()} for run, scale in zip(runs, scales, strict=True)]


def oracle_gain(boards: Sequence[Board]) -> float | None:
    """Return the oracle's gain on the methods' scale, or None unless each counted board has it and the baseline."""
    gains = []
    for ranking in map(deciding_ranking, counted_boards(boards)):
        if ranking.oracle_losses is None or BASELINE not in ranking.losses:
            return None
        gains.append((ranking.losses[BASELINE] - ranking.oracle_losses) / _spread(ranking.losses))
    return float(np.nanmean(np.concatenate(gains)))


def _spread(losses: Losses) -> float:
    return float(np.nanstd(list(losses.values()))) or 1


def _wins(rankings: Sequence[Ranking], runs: Sequence[Losses]) -> Wins:
    """Return each method's significant wins over all the rankings together. `runs` are their scaled losses."""
    if len(rankings) == 1:
        return rankings[0].tests.wins
    samples = defaultdict(list)
    for ranking, losses in zip(rankings, runs, strict=True):
        samples[ranking.ids].append(losses)
    return wins_over_runs(list(samples.values()))


def _costs(boards: Sequence[Board], unit: CostUnit) -> dict[str, float]:
    """Return the geometric mean of each method's cost per example, over all the boards.

    Where a method did not run, its cost is estimated from its ratio to the others' on shared runs. Otherwise it would
    look cheap for skipping the long texts.
    """
    runs = [{one.method: unit.of(one) for one in board.summaries} for board in boards]
    logs = means_over_runs([{method: np.log([own]) for method, own in run.items() if own} for run in runs])
    free = {method: 0.0 for run in runs for method, own in run.items() if own == 0}
    return free | {method: float(f"{math.exp(log):.9g}") for method, log in logs.items()}


def leader(standings: Sequence[Standing]) -> Standing | None:
    """Return the first ranked method that asks the model."""
    return next((one for one in standings if one.band and not one.is_blind and one.method != BASELINE), None)
