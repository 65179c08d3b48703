"""Paired comparisons of methods, and the ranks that follow from them."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from cfbench.results.schema import Finding, with_interval
from cfbench.results.statistics import ALPHA, Estimate, estimate, examples_needed, holm, sign_flip_p

MOST_EXACT = 60  # the most methods that are ranked by exact tests; their 1,770 pairs take about a second
Levels = Mapping[str, np.ndarray]  # each method's first-flip levels, with the examples in one order


class Comparison(NamedTuple):
    """A paired test of how many points of mask % `method` scores below `other`."""

    method: str
    other: str
    differences: np.ndarray
    p_uncorrected: float
    p_value: float
    tests: int  # the number of tests that were corrected together

    @property
    def gain(self) -> Estimate:
        return estimate(self.differences)

    @property
    def significant(self) -> bool:
        return self.p_value < ALPHA

    @property
    def is_better(self) -> bool:
        return self.significant and bool(self.differences.sum() > 0)

    def examples_for(self, difference: float) -> int | None:
        """Return how many examples would detect this difference, or None if the sample has no variance to go by."""
        if len(self.differences) < 2 or not self.differences.any():
            return None
        return examples_needed(difference, float(self.differences.std(ddof=1)), self.tests)


def comparison_columns(comparison: Comparison | None) -> Finding:
    """Return a comparison's gain, interval and p-values as the columns of a report row."""
    test = {key: getattr(comparison, key, None) for key in ("p_value", "p_uncorrected", "significant")}
    return with_interval("gain", comparison.gain if comparison else None) | test


def compare(levels: Levels, pairs: Sequence[tuple[str, str]]) -> list[Comparison]:
    """Test each (method, other) pair, and correct the p-values together by Holm's method."""
    differences = [levels[other] - levels[method] for method, other in pairs]
    p_values = list(map(sign_flip_p, differences))
    tests = zip(pairs, differences, p_values, holm(p_values).tolist(), strict=True)
    return [Comparison(*pair, difference, p, corrected, len(pairs)) for pair, difference, p, corrected in tests]


def against(levels: Levels, baseline: str) -> dict[str, Comparison]:
    """Compare every other method with the baseline, if the baseline was run."""
    pairs = [(method, baseline) for method in levels if method != baseline and baseline in levels]
    return {comparison.method: comparison for comparison in compare(levels, pairs)}


def best_first(levels: Levels) -> list[str]:
    return sorted(levels, key=lambda method: (levels[method].sum(), method))


def between(levels: Levels) -> list[Comparison]:
    """Compare every pair of methods, naming the better one first."""
    return compare(levels, list(combinations(best_first(levels), 2)))


def rank_bands(methods: Sequence[str], pairs: Sequence[Comparison]) -> dict[str, tuple[int, int]]:
    """Return each method's best and worst possible rank: below all that beat it, and above all that it beats."""
    best, worst = dict.fromkeys(methods, 1), dict.fromkeys(methods, len(methods))
    for pair in pairs:
        best[pair.other] += pair.is_better
        worst[pair.method] -= pair.is_better
    return {method: (best[method], worst[method]) for method in methods}


def approximate_bands(samples: Sequence[Sequence[Levels]]) -> dict[str, tuple[int, int]]:
    """Return `rank_bands` for very many methods or several tasks, using the permutation test's normal approximation.

    `samples` groups the runs that have the same examples. An example's differences in those runs are not independent,
    so they are summed first. Each pair of methods is compared on the runs that have both.
    """
    from scipy.special import ndtr

    methods = list(dict.fromkeys(method for runs in samples for levels in runs for method in levels))
    leads, squares, step = np.zeros((len(methods),) * 2), np.zeros((len(methods),) * 2), 0
    for runs in samples:
        absent = 0 * next(iter(runs[0].values()))
        rows = [np.array([levels.get(method, absent) for method in methods], dtype=float) for levels in runs]
        both = [np.outer(present := matrix.any(1), present) for matrix in rows]
        for matrix, shared in zip(rows, both, strict=True):
            leads += shared * (matrix.sum(1) - matrix.sum(1)[:, None])
            step = np.gcd(step, np.gcd.reduce(matrix.astype(int), axis=None))
            for other, other_shared in zip(rows, both, strict=True):
                diagonal = (products := matrix @ other.T).diagonal()
                squares += shared * other_shared * (diagonal + diagonal[:, None] - products - products.T)
    first, second = np.triu_indices(len(methods), 1)
    lead, spread = leads[first, second], np.sqrt(squares[first, second].clip(min=1))
    # Changing one sign moves the sum by at least two steps, so the continuity correction is one step.
    decided = holm(2 * ndtr(-(np.abs(lead) - step).clip(min=0) / spread)) < ALPHA
    winners, losers = np.where(lead > 0, [first, second], [second, first])[:, decided]
    wins, losses = (np.bincount(side, minlength=len(methods)).tolist() for side in (winners, losers))
    return {method: (1 + losses[i], len(methods) - wins[i]) for i, method in enumerate(methods)}
