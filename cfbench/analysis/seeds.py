"""Runs that differ only in their seeds, taken together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

import numpy as np

from cfbench.analysis.boards import Board, Ranking
from cfbench.analysis.comparisons import against, between, rank_bands
from cfbench.analysis.rows import Row, place, tested
from cfbench.console import warn
from cfbench.digests import digest
from cfbench.names import BASELINE


def across_seeds(boards: Sequence[Board]) -> Iterator[Row]:
    groups: dict[str, list[tuple[Board, Ranking]]] = defaultdict(list)
    for board in boards:
        summary, setup = board.summaries[0], board.summaries[0].setup
        alike = [board.task, summary.n, setup.model, setup.model_dump(include={"task_version", "labels", "unit"})]
        for ranking in board.rankings:
            groups[digest(alike, ranking.strategy, ranking.identity)].append((board, ranking))
    for runs in groups.values():
        setups = [board.summaries[0].setup for board, _ in runs]
        # Equal seeds that drew other examples had other data.
        if 1 < len(runs) == len({(setup.seed, setup.method_seed) for setup in setups}):
            where = place(runs[0][0]) | {"setup": "+".join(board.id for board, _ in runs)}
            yield from (where | row for row in _pooled([ranking for _, ranking in runs]))


def _pooled(rankings: list[Ranking]) -> Iterator[Row]:
    methods = []
    for method in (method for method in rankings[0].levels if all(method in one.levels for one in rankings)):
        if len({digest(one.results[method].summary.method_identity) for one in rankings}) == 1:
            methods.append(method)
        else:
            warn(f"The seeds of {method} under {rankings[0].title} are not pooled: they ran other code or options.")
    levels = {method: _by_example(rankings, method) for method in methods}
    gains, bands = against(levels, BASELINE), rank_bands(methods, between(levels))
    for method in sorted(methods, key=lambda method: levels[method].mean()):
        yield {
            "strategy": rankings[0].title,
            "method": method,
            "seeds": len(rankings),
            "examples": len(levels[method]),
            "rank": bands[method][0],
            "worst_rank": bands[method][1],
            "mask_percent": float(levels[method].mean()),
            "deviation": stdev(float(one.levels[method].mean()) for one in rankings),
            **tested(gains.get(method)),
        }


def _by_example(rankings: list[Ranking], method: str) -> np.ndarray:
    """An example that several seeds drew counts once, with its mean level: its repeats are not new evidence."""
    found = defaultdict(list)
    for ranking in rankings:
        ids = sorted(record.id for record in ranking.results[method].records)
        for id_, level in zip(ids, ranking.levels[method].tolist(), strict=True):
            found[id_].append(level)
    return np.array([fmean(found[id_]) for id_ in sorted(found)])
