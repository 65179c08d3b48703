"""Paired comparisons of methods, and the ranks that follow from them."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from cfbench.results.statistics import ALPHA, Estimate, estimate, examples_needed, holm, sign_flip_p

MOST_EXACT = 60  # methods, whose 1,770 pairs take about a second
Levels = Mapping[str, np.ndarray]  # each method's first-flip levels, with the examples in one order


class Comparison(NamedTuple):
    """By how many points `method` needs fewer units than `other`."""

    method: str
    other: str
    differences: np.ndarray
    p_uncorrected: float
    p_value: float
    tests: int  # that were corrected together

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
        """None where these examples show no spread to go by."""
        if len(self.differences) < 2 or not self.differences.any():
            return None
        return examples_needed(difference, float(self.differences.std(ddof=1)), self.tests)


def compare(levels: Levels, pairs: Sequence[tuple[str, str]]) -> list[Comparison]:
    """The pairs are one family for Holm's correction."""
    differences = [levels[other] - levels[method] for method, other in pairs]
    p_values = list(map(sign_flip_p, differences))
    found = zip(pairs, differences, p_values, holm(p_values).tolist(), strict=True)
    return [Comparison(*pair, own, p, corrected, len(pairs)) for pair, own, p, corrected in found]


def against(levels: Levels, baseline: str) -> dict[str, Comparison]:
    pairs = [(method, baseline) for method in levels if method != baseline and baseline in levels]
    return {one.method: one for one in compare(levels, pairs)}


def best_first(levels: Levels) -> list[str]:
    return sorted(levels, key=lambda method: (levels[method].sum(), method))


def between(levels: Levels) -> list[Comparison]:
    """Every pair, the better method first."""
    return compare(levels, list(combinations(best_first(levels), 2)))


def rank_bands(methods: Sequence[str], pairs: Sequence[Comparison]) -> dict[str, tuple[int, int]]:
    """Each method's best and worst possible rank: below all that beat it, and above all that it beats."""
    best, worst = dict.fromkeys(methods, 1), dict.fromkeys(methods, len(methods))
    for pair in pairs:
        best[pair.other] += pair.is_better
        worst[pair.method] -= pair.is_better
    return {method: (best[method], worst[method]) for method in methods}


def approximate_bands(samples: Sequence[Sequence[Levels]]) -> dict[str, tuple[int, int]]:
    """`rank_bands` for very many methods or for several tasks, by the permutation test's normal approximation.

    Each pair is compared on the runs that have both. The runs of one sample have the same examples, whose differences
    are added up first, since they are not independent.
    """
    from scipy.special import ndtr

    methods = list(dict.fromkeys(method for runs in samples for levels in runs for method in levels))
    leads, squares, step = np.zeros((len(methods),) * 2), np.zeros((len(methods),) * 2), 0
    for runs in samples:
        absent = 0 * next(iter(runs[0].values()))
        rows = [np.array([levels.get(method, absent) for method in methods], dtype=float) for levels in runs]
        both = [np.outer(has := own.any(1), has) for own in rows]
        for own, shared in zip(rows, both, strict=True):
            leads += shared * (own.sum(1) - own.sum(1)[:, None])
            step = np.gcd(step, np.gcd.reduce(own.astype(int), axis=None))
            for other, also in zip(rows, both, strict=True):
                diagonal = (products := own @ other.T).diagonal()
                squares += shared * also * (diagonal + diagonal[:, None] - products - products.T)
    first, second = np.triu_indices(len(methods), 1)
    lead, spread = leads[first, second], np.sqrt(squares[first, second].clip(min=1))
    # A change of one sign moves the sum by two steps, so half of that is the correction for continuity.
    decided = holm(2 * ndtr(-(np.abs(lead) - step).clip(min=0) / spread)) < ALPHA
    winners, losers = np.where(lead > 0, [first, second], [second, first])[:, decided]
    wins, losses = (np.bincount(side, minlength=len(methods)).tolist() for side in (winners, losers))
    return {method: (1 + losses[i], len(methods) - wins[i]) for i, method in enumerate(methods)}
