"""Confidence intervals and significance tests over examples.

No result depends on the order of the examples or varies from run to run. scipy is imported on first use, because
importing it takes over half a second.
"""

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
SMALL_SAMPLE = 50  # with fewer examples, a plain percentile interval covers the truth only 91 or 92% of the time
NORMAL = NormalDist()
MOST_SEEDS = 100  # a mean of levels over seeds is recognised as a fraction up to this denominator
# The permutation test writes the differences as multiples of a common step where it can.
FEW_STEPS = 100  # it is exact for any number of pairs if no difference is larger than this many steps,
MOST_STEPS = 2**17  # or if all differences add up to at most this many steps,
MOST_COUNTED = 32  # or if at most this many pairs differ
LARGEST_COUNTED = 12  # otherwise it counts the signs of this many largest differences, and approximates the others
ROUNDING = 1e-12  # numbers this close, relative to their size, count as equal


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float]


def estimate(values: Sequence[float] | np.ndarray) -> Estimate:
    """Return the mean with a 95% percentile bootstrap interval."""
    distinct, counts = np.unique(values, return_counts=True)
    # Drawing how often each distinct value occurs, instead of drawing examples as scipy.stats.bootstrap does, makes
    # the interval independent of the examples' order, and equally fast for any number of examples.
    n = len(values)
    drawn = resamples(n) if len(distinct) == n else keyed_rng("bootstrap").multinomial(n, counts / n, size=RESAMPLES)
    return Estimate(math.fsum(values) / n, percentile_interval(drawn @ distinct / n, n))


def continuous_estimate(values: Sequence[float] | np.ndarray) -> Estimate:
    """Return the mean with a 95% symmetric bootstrap-t interval.

    It is for unbounded values such as drops, whose skew and outliers make the percentile interval too narrow.
    """
    mean = math.fsum(values) / len(values)
    margin = float(np.quantile(np.abs(_bootstrap_t_errors(values, mean)), 1 - ALPHA))
    return Estimate(mean, (mean - margin, mean + margin))


def difference_estimate(differences: np.ndarray) -> Estimate:
    """Return the mean of paired differences with a 95% interval, whose two sides may differ in length.

    One large win would stretch a symmetric interval across zero, however significant the test. The equal-tailed
    bootstrap-t interval alone covers too seldom, so neither side is shorter than in Student's interval.
    Differences of levels are bounded, and get the percentile interval.
    """
    if is_discrete(differences):
        return estimate(differences)
    from scipy.special import stdtrit

    n = len(differences)
    mean = math.fsum(differences) / n
    least = stdtrit(n - 1, 1 - ALPHA / 2) * np.sort(differences).std(ddof=1) / math.sqrt(n) if n > 1 else 0
    under, over = np.quantile(_bootstrap_t_errors(differences, mean), [ALPHA / 2, 1 - ALPHA / 2])
    return Estimate(mean, (mean - float(max(over, least)), mean + float(max(-under, least))))


def _bootstrap_t_errors(values: Sequence[float] | np.ndarray, mean: float) -> np.ndarray:
    """Return each resample's t statistic, times the sample's standard error."""
    n, centered = len(values), np.sort(values) - mean
    if not (variance := float(np.mean(centered**2))):
        return np.zeros(1)
    shifts, squares = (resamples(n) @ np.column_stack([centered, centered**2]) / n).T
    # A resample of tied values has no variance, so every variance is raised by a little of the sample's.
    return shifts / np.sqrt(squares - shifts**2 + variance / n) * math.sqrt(variance + variance / n)


@lru_cache(maxsize=8)  # drawing takes far longer than the rest of an estimate
def resamples(n: int) -> np.ndarray:
    """Return how often each resample (a row) draws each of `n` examples."""
    counts = keyed_rng("bootstrap").multinomial(n, np.ones(n) / n, size=RESAMPLES)
    return counts.astype(float if n <= 1000 else np.uint8)  # floats multiply faster, and bytes take less memory


def is_discrete(values: np.ndarray) -> bool:
    """Return whether all values are simple fractions, as levels, their means over seeds and their differences are."""
    return all(
        math.isfinite(value) and abs(Fraction(value).limit_denominator(MOST_SEEDS) - value) < 1e-11
        for value in np.unique(values[values != np.rint(values)]).tolist()
    )


def percentile_interval(resampled: np.ndarray, n: int) -> tuple[float, float]:
    """Return the central 95% of a statistic's bootstrap distribution over `n` examples.

    Small samples get the expanded percentile interval, which is wider by the ratio of Student's interval to the normal
    one.
    """
    tail = ALPHA / 2
    if 1 < n < SMALL_SAMPLE:
        from scipy.special import stdtrit

        tail = NORMAL.cdf(math.sqrt(n / (n - 1)) * stdtrit(n - 1, tail))
    low, high = np.percentile(resampled, [100 * tail, 100 - 100 * tail])
    return float(low), float(high)


@lru_cache(maxsize=4096)  # a board asks for the same few counts many times
def share(hits: int, n: int) -> Estimate:
    """Return a proportion in percent with Wilson's interval. A bootstrap interval is too narrow near 0 and 100."""
    from scipy.stats import binomtest

    low, high = binomtest(hits, n).proportion_ci(1 - ALPHA, method="wilson")
    return Estimate(100 * hits / n, (100 * float(low), 100 * float(high)))


def sign_flip_p(differences: Sequence[float] | np.ndarray) -> float:
    """Return the p-value of the two-sided paired permutation test. It does not depend on the differences' scale.

    The test is exact for differences that are small multiples of one step, as levels and their means over a few seeds
    are, and for up to MOST_COUNTED differences of any kind. Otherwise the small ones' sum is taken as normal.
    """
    # scipy.stats.permutation_test is too slow for testing every pair of methods: on 100 examples it takes 117 ms for
    # an estimate, where this takes 0.6 ms for the exact value. Enumerating 15 arbitrary differences takes it 148 ms,
    # doubling with each further one, against 0.4 ms here.
    values = np.asarray(differences, dtype=float)
    if not np.isfinite(values).all():
        raise ValueError("A permutation test needs finite differences.")
    if not len(values := values[values != 0]):
        return 1.0
    values = values / np.abs(values).max()
    if (whole := _as_multiples(values)) is not None:
        chances = _sum_distribution(tuple(sorted(Counter(np.abs(whole[whole != 0]).tolist()).items())))
        tail = chances[: min(whole[whole > 0].sum(), -whole[whole < 0].sum()) + 1].sum()
    else:
        sizes = np.sort(np.abs(values))
        observed = min(math.fsum(values[values > 0]), -math.fsum(values[values < 0])) * (1 + ROUNDING)
        tail = (_counted_tail if len(sizes) <= MOST_COUNTED else _approximate_tail)(sizes, observed)
    return min(1.0, 2 * float(tail))


def _as_multiples(values: np.ndarray) -> np.ndarray | None:
    """Return values in [-1, 1] as whole multiples of their common step, or None if the multiples are too large."""
    steps = 1
    for size in np.unique(np.abs(values)).tolist():
        fraction = Fraction(size).limit_denominator(MOST_STEPS)
        steps = math.lcm(steps, fraction.denominator)
        if steps > MOST_STEPS or not math.isclose(fraction, size, rel_tol=ROUNDING):
            return None
    whole = np.rint(values * steps).astype(np.int64)
    return whole if steps <= FEW_STEPS or np.abs(whole).sum() <= MOST_STEPS else None


@lru_cache(maxsize=256)
def _sum_distribution(sizes: tuple[tuple[int, int], ...]) -> np.ndarray:
    """Return the distribution of the sum of the positive differences when all signs are random.

    `sizes` pairs each absolute difference with the number of times that it occurs.
    """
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
    """Return the fraction of all subsets whose sum is at most `observed`, from the subset sums of two halves."""
    first, second = np.sort(_subset_sums(sizes[::2])), np.sort(_subset_sums(sizes[1::2]))
    return float(np.searchsorted(second, observed - first, side="right").sum() / 2 ** len(sizes))


def _subset_sums(sizes: np.ndarray) -> np.ndarray:
    return reduce(lambda sums, size: np.concatenate([sums, sums + size]), sizes, np.zeros(1))


def _approximate_tail(sizes: np.ndarray, observed: float) -> float:
    """Approximate `_counted_tail` for ascending sizes.

    A few outliers make the distribution lumpy, so the subsets of the largest sizes are counted. The sum of a random
    subset of the others is nearly normal.
    """
    from scipy.special import ndtr

    others, room = sizes[:-LARGEST_COUNTED], observed - _subset_sums(sizes[-LARGEST_COUNTED:])
    return float(np.mean((room >= 0) * ndtr((2 * room - others.sum()) / math.hypot(*others))))


def holm(p_values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Adjust p-values by Holm's method, which keeps the chance of any false positive among them at ALPHA."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def examples_needed(difference: float, deviation: float, tests: int = 1) -> int | None:
    """Return how many examples give an 80% chance of detecting a true difference of this size.

    `deviation` is the standard deviation of the paired differences. The test is taken to be the most significant of
    `tests` that are corrected together. Returns None for a difference of zero.
    """
    if not difference:
        return None
    z = NORMAL.inv_cdf(1 - ALPHA / 2 / tests)
    fewest = math.floor(math.log2(2 * tests / ALPHA)) + 1  # with fewer pairs, no outcome can be significant
    return max(fewest, math.ceil(((z + NORMAL.inv_cdf(POWER)) * deviation / difference) ** 2 + z**2 / 2))


def spearman(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return Spearman's ρ along the last axis, with average ranks for ties. It is NaN where either side is constant."""
    from scipy.stats import rankdata

    # The centred ranks and their sums are exact, so equal correlations stay equal for `estimate`. With
    # scipy.stats.spearmanrho they differ in the last bit, which moved 105 of the leaderboard's 114 intervals.
    a, b = (rankdata(side, axis=-1) - (np.shape(side)[-1] + 1) / 2 for side in (first, second))
    with np.errstate(invalid="ignore"):
        return (a * b).sum(-1) / np.sqrt((a**2).sum(-1) * (b**2).sum(-1))
