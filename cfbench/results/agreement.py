"""Rank agreement: whether two strategies put the methods in the same order, example by example."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from cfbench.core.digests import keyed_rng
from cfbench.results.boards import Board, Ranking
from cfbench.results.rows import Finding, place, with_interval
from cfbench.results.statistics import RESAMPLES, estimate, percentile_interval, spearman

FEWEST_DEFINED = 6  # examples, for an interval


def agreement(board: Board) -> Iterator[Finding]:
    for one, other in combinations(board.rankings, 2):
        if len(methods := _in_all(one, other)) > 1:
            each = _by_example(one, other, methods)
            defined = each[~np.isnan(each)]
            yield {
                "strategy": one.title,
                "other": other.title,
                **(_rho(*estimate(defined), len(defined)) if len(defined) else with_interval("rho", None)),
                "methods": len(methods),
                "examples": len(defined),
                "undefined": len(each) - len(defined),
            }


def agreement_differences(boards: Sequence[Board]) -> Iterator[Finding]:
    """For each two predictors that were asked about the same examples, under the strategies that they share."""
    for first, second in combinations(boards, 2):
        if _all_but_the_predictor(first) != _all_but_the_predictor(second):
            continue
        shared = [(one, twin) for one in first.rankings for twin in second.rankings if _is_same_strategy(one, twin)]
        for (one, one_twin), (other, other_twin) in combinations(shared, 2):
            if len(methods := _in_all(one, other, one_twin, other_twin)) > 1:
                yield place(first) | {
                    "minus_predictor": second.predictor,
                    "minus_setup": second.id,
                    "strategy": one.title,
                    "other": other.title,
                    **_difference(_by_example(one, other, methods), _by_example(one_twin, other_twin, methods)),
                    "methods": len(methods),
                }


def _all_but_the_predictor(board: Board) -> Any:
    return board.task, board.summaries[0].setup.model_dump(exclude={"predictor"})


def _is_same_strategy(one: Ranking, other: Ranking) -> bool:
    """A token strategy's stand-in is the predictor's own affair."""
    return one.strategy == other.strategy and (not one.is_editor or one.identity == other.identity)


def _in_all(*rankings: Ranking) -> list[str]:
    return [method for method in rankings[0].levels if all(method in ranking.levels for ranking in rankings)]


def _by_example(one: Ranking, other: Ranking, methods: list[str]) -> np.ndarray:
    return spearman(*(np.stack([ranking.levels[method] for method in methods], axis=1) for ranking in (one, other)))


def _difference(first: np.ndarray, second: np.ndarray) -> Finding:
    """Of the two means, each over the examples where it is defined. Both sides are resampled together."""
    n = len(first)
    weights = np.vstack([np.ones(n), keyed_rng("bootstrap").multinomial(n, np.ones(n) / n, size=RESAMPLES)])
    with np.errstate(invalid="ignore"):
        ours, theirs = (weights @ np.nan_to_num(side) / (weights @ ~np.isnan(side)) for side in (first, second))
    if np.isnan((differences := ours - theirs)[0]):
        return with_interval("rho", None)
    defined = int(min((~np.isnan(side)).sum() for side in (first, second)))
    return _rho(float(differences[0]), percentile_interval(differences[~np.isnan(differences)], defined), defined)


def _rho(mean: float, interval: tuple[float, float], defined: int) -> Finding:
    return (
        with_interval("rho", (mean, interval))
        if defined >= FEWEST_DEFINED
        else with_interval("rho", None) | {"rho": mean}
    )
