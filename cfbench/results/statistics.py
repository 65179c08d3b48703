"""Intervals and tests over examples. None depends on the examples' order, or varies from run to run."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from cfbench.digests import keyed_rng

RESAMPLES = 2000
ALPHA, POWER = 0.05, 0.8
FEW = 50  # examples. With fewer, plain percentiles cover only 91 or 92% of the time
NORMAL = NormalDist()


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float]


def estimate(values: Sequence[float] | np.ndarray) -> Estimate:
    """The mean, with a 95% percentile bootstrap interval."""
    distinct, counts = np.unique(values, return_counts=True)
    # A resample is only how often each value was drawn, which keeps this fast for any number of examples.
    drawn = keyed_rng("bootstrap").multinomial(len(values), counts / len(values), size=RESAMPLES)
    return Estimate(math.fsum(values) / len(values), percentile_interval(drawn @ distinct / len(values), len(values)))


def percentile_interval(resampled: np.ndarray, n: int) -> tuple[float, float]:
    tail = ALPHA / 2
    if 1 < n < FEW:  # the expanded interval: as much wider as Student's is than the normal one
        from scipy.special import stdtrit

        tail = NORMAL.cdf(math.sqrt(n / (n - 1)) * stdtrit(n - 1, tail))
    low, high = np.percentile(resampled, [100 * tail, 100 - 100 * tail])
    return float(low), float(high)


def share(hits: int, n: int) -> Estimate:
    """In percent, with Wilson's interval: a bootstrap has no width at 0 or 100, and too little near them."""
    z = NORMAL.inv_cdf(1 - ALPHA / 2)
    centre, half = hits + z**2 / 2, z * math.sqrt(hits * (n - hits) / n + z**2 / 4)
    low, high = (100 * (centre + sign * half) / (n + z**2) for sign in (-1, 1))
    return Estimate(100 * hits / n, (low if hits else 0.0, high if hits < n else 100.0))


def sign_flip_p(differences: Sequence[float] | np.ndarray) -> float:
    """The two-sided paired permutation test, exact for any number of pairs. Differences count in whole numbers."""
    whole = np.rint(differences).astype(int)
    if not whole.any():
        return 1.0
    whole //= np.gcd.reduce(whole)
    chances = _sums(tuple(sorted(Counter(np.abs(whole[whole != 0]).tolist()).items())))
    return min(1.0, 2 * float(chances[: min(whole[whole > 0].sum(), -whole[whole < 0].sum()) + 1].sum()))


@lru_cache(maxsize=256)
def _sums(sizes: tuple[tuple[int, int], ...]) -> np.ndarray:
    """The chance of each sum of the positive differences, if each (size, count) took its signs at random."""
    chances = np.ones(1)
    for size, count in sizes:
        ways = np.cumsum([0.0, *np.log(np.arange(count, 0, -1) / np.arange(1, count + 1))])  # log binomials
        spaced = np.zeros(size * count + 1)
        spaced[::size] = np.exp(ways - count * math.log(2))
        chances = np.convolve(chances, spaced)
    return chances


def holm(p_values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Adjusted so that the chance of any false finding among them stays at alpha."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def examples_needed(difference: float, deviation: float, tests: int = 1) -> int | None:
    """For an 80% chance that a true difference of this size is found, as the strongest of so many tests."""
    if not difference:
        return None
    z = NORMAL.inv_cdf(1 - ALPHA / 2 / tests)
    fewest = math.floor(math.log2(2 * tests / ALPHA)) + 1  # no signs of fewer pairs are rare enough
    return max(fewest, math.ceil(((z + NORMAL.inv_cdf(POWER)) * deviation / difference) ** 2 + z**2 / 2))


def spearman(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Along the last axis, with average ranks for ties. NaN where either side is constant."""
    from scipy.stats import rankdata

    a, b = (rankdata(side, axis=-1) - (np.shape(side)[-1] + 1) / 2 for side in (first, second))
    with np.errstate(invalid="ignore"):
        return (a * b).sum(-1) / np.sqrt((a**2).sum(-1) * (b**2).sum(-1))
