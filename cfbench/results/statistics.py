"""Intervals and tests over examples. None depends on the examples' order, or varies from run to run."""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache, reduce
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from cfbench.core.digests import keyed_rng

RESAMPLES = 2000
ALPHA, POWER = 0.05, 0.8
FEW = 50  # examples. With fewer, plain percentiles cover only 91 or 92% of the time
NORMAL = NormalDist()
# The permutation test's limits.
FEW_STEPS = 100  # if no difference has more steps, the test is exact for any number of pairs
MOST_STEPS = 2**17  # otherwise it is exact if all differences together have no more
MOST_COUNTED = 32  # or if no more pairs differ
PERMUTATIONS = 200_000  # for an estimate
ROUNDING = 1e-12  # numbers this close, relative to their size, count as equal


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
    """The two-sided paired permutation test. The result does not depend on the differences' scale.

    It is exact for differences that are small multiples of one step, as levels and their means over a few seeds are,
    and for a few differences of any kind. Otherwise it is estimated from seeded random signs.
    """
    values = np.asarray(differences, dtype=float)
    if not np.isfinite(values).all():
        raise ValueError("A permutation test needs finite differences.")
    if not len(values := values[values != 0]):
        return 1.0
    values = values / np.abs(values).max()
    if (whole := _as_multiples(values)) is not None:
        chances = _sums(tuple(sorted(Counter(np.abs(whole[whole != 0]).tolist()).items())))
        tail = chances[: min(whole[whole > 0].sum(), -whole[whole < 0].sum()) + 1].sum()
    else:
        sizes = np.sort(np.abs(values))
        observed = min(math.fsum(values[values > 0]), -math.fsum(values[values < 0])) * (1 + ROUNDING)
        tail = (_counted_tail if len(sizes) <= MOST_COUNTED else _sampled_tail)(sizes, observed)
    return min(1.0, 2 * float(tail))


def _as_multiples(values: np.ndarray) -> np.ndarray | None:
    """Values from -1 to 1 as whole numbers of their common step, or None if `_sums` would take too long with those."""
    steps = 1
    for size in np.unique(np.abs(values)).tolist():
        fraction = Fraction(size).limit_denominator(MOST_STEPS)
        steps = math.lcm(steps, fraction.denominator)
        if steps > MOST_STEPS or not math.isclose(fraction, size, rel_tol=ROUNDING):
            return None
    whole = np.rint(values * steps).astype(np.int64)
    return whole if steps <= FEW_STEPS or np.abs(whole).sum() <= MOST_STEPS else None


@lru_cache(maxsize=256)
def _sums(sizes: tuple[tuple[int, int], ...]) -> np.ndarray:
    """The chance of each sum of the positive differences, if each (size, count) took its signs at random."""
    chances = np.ones(1)
    for size, count in sizes:
        ways = np.cumsum([0.0, *np.log(np.arange(count, 0, -1) / np.arange(1, count + 1))])  # log binomials
        binomial = np.exp(ways - count * math.log(2))
        combined = np.zeros(len(chances) + size * count)
        # Both branches convolve with the binomial at a stride of `size`. The one with the shorter loop is taken.
        if size <= count:
            for first in range(min(size, len(chances))):
                combined[first::size] = np.convolve(chances[first::size], binomial)
        else:
            for positives, chance in enumerate(binomial):
                combined[positives * size : positives * size + len(chances)] += chance * chances
        chances = combined
    return chances


def _counted_tail(sizes: np.ndarray, observed: float) -> float:
    """The share of all subsets whose sum is at most `observed`, found from the subset sums of two halves."""
    first, second = (
        np.sort(reduce(lambda sums, size: np.concatenate([sums, sums + size]), half, np.zeros(1)))
        for half in (sizes[::2], sizes[1::2])
    )
    return float(np.searchsorted(second, observed - first, side="right").sum() / 2 ** len(sizes))


def _sampled_tail(sizes: np.ndarray, observed: float) -> float:
    """As `_counted_tail`, from random subsets. The observed one counts among them, so the result is never 0."""
    rng, sums = keyed_rng("permutation"), np.zeros(PERMUTATIONS)
    for size in sizes:
        sums += size * rng.integers(2, size=PERMUTATIONS, dtype=bool)
    return (int((sums <= observed).sum()) + 1) / (PERMUTATIONS + 1)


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
