"""Step-down max-t tests of all pairs of methods at once (Westfall and Young 1993; Romano and Wolf 2005).

A pair's statistic is the sum of its differences over the root of their sum of squares. That is an increasing function
of the paired t statistic, and it is also defined when the differences have no variance. As in a moderated t test (Smyth
2004), a prior is then added to the sum of squares: a few squared differences of a typical pair's size. Without it, two
methods with large differences only on rare examples would get a large statistic whenever those examples are missing.
In a sample, that gives a false positive. In the resamples, it raises the critical value so that no pair is significant.

The statistic is tested against two null distributions, and the larger p-value counts:
- Giving each example a random sign is exact on any number of examples, but only if the differences are symmetric.
- Resampling the examples (the bootstrap-t) allows for skewed differences, but needs more examples.
All pairs get the same signs and the same resamples, which keeps the correlation between them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cfbench.core.digests import keyed_rng

SIGN_DRAWS = 4096  # this covers every assignment of signs to 13 examples or fewer
RESAMPLES = 2048
PRIOR_EXAMPLES = 4  # how many differences of a typical size are added to each pair's sum of squares
MOST_CELLS = 2**23  # the largest array of signs or differences that is held at once
PAIRS_AT_ONCE = 256
TIE = 1e-4  # statistics this close count as equal, because their sums are taken in float32
ROUNDING = 1e-12  # what is left of equal differences when their mean is subtracted

# The runs on one set of examples, as an array of (run, method, example), with NaN where a method has no value.
Sample = np.ndarray
# From differences (pair, example) and weights (example, draw) to statistics (pair, draw).
Statistics = Callable[[np.ndarray, np.ndarray], np.ndarray]


class PairTests(NamedTuple):
    """One value for each pair of methods, in the order of `np.triu_indices`."""

    leads: np.ndarray  # positive if the pair's first method has the lower values
    p_values: np.ndarray  # two-sided, and corrected for all pairs


def step_down(samples: Sequence[Sample]) -> PairTests:
    """Test every pair of methods on the examples that both have. An example's differences are summed over its runs."""
    samples = [_in_value_order(sample) for sample in samples]
    n, pairs = sum(sample.shape[2] for sample in samples), np.transpose(np.triu_indices(samples[0].shape[1], 1))
    if not n or not len(pairs):
        return PairTests(np.zeros(len(pairs)), np.ones(len(pairs)))
    prior = PRIOR_EXAMPLES * _typical_square(_differences(samples, pairs, n))
    leads = np.concatenate([_scaled(rows, prior).sum(1) for rows in _differences(samples, pairs, n)])
    weakest_first = np.argsort(np.abs(leads), kind="stable")
    thresholds = (np.abs(leads[weakest_first]) - TIE).astype(np.float32)

    def shares(statistics: Statistics, draws: Iterator[np.ndarray]) -> np.ndarray:
        """For each pair, the share of the draws in which it or a weaker pair reaches its observed statistic."""
        exceeded, count = np.zeros(len(pairs)), 0
        for weights in draws:
            count, done, largest = count + weights.shape[1], 0, np.zeros(weights.shape[1], np.float32)
            for rows in _differences(samples, pairs[weakest_first], n):
                for drawn in np.abs(statistics(_scaled(rows, prior), weights)):
                    exceeded[done] += np.count_nonzero(np.maximum(largest, drawn, out=largest) >= thresholds[done])
                    done += 1
        return exceeded / count

    both = np.maximum(shares(_with_signs, _signs(n)), shares(_resampled, _counts(n)))
    p_values = np.empty(len(pairs))
    p_values[weakest_first] = np.maximum.accumulate(both[::-1])[::-1]
    return PairTests(leads, p_values)


def _with_signs(rows: np.ndarray, signs: np.ndarray) -> np.ndarray:
    return rows.astype(np.float32) @ signs


def _resampled(rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Shift each pair's differences to a mean of zero, and return its statistic in each resample.

    Ties stay ties, since they say nothing about which method is better.
    """
    differs = rows != 0
    # The rows come from `_scaled`, so the prior, on their scale, is 1 minus their sum of squares.
    prior = np.maximum(1 - np.square(rows).sum(1, keepdims=True), ROUNDING).astype(np.float32)
    centred = rows - differs * rows.sum(1, keepdims=True) / np.maximum(differs.sum(1, keepdims=True), 1)
    centred = np.where(np.abs(centred) > ROUNDING, centred, 0).astype(np.float32)
    return centred @ counts / np.sqrt(np.square(centred) @ counts + prior)


def _in_value_order(sample: Sample) -> Sample:
    """Sort the examples by their values, so that the signs that they get do not depend on their order."""
    if np.isinf(sample).any():
        raise ValueError("A permutation test needs finite differences.")
    return np.take(sample, np.lexsort(np.concatenate(list(sample))), axis=2)


def _differences(samples: Sequence[Sample], pairs: np.ndarray, n: int) -> Iterator[np.ndarray]:
    """Yield the pairs' differences as arrays of (pair, example), with 0 where a method has no value."""
    size = max(1, min(PAIRS_AT_ONCE, MOST_CELLS // n))
    for start in range(0, len(pairs), size):
        first, second = pairs[start : start + size].T
        yield np.hstack([np.nansum(sample[:, second] - sample[:, first], axis=0) for sample in samples])


def _typical_square(differences: Iterator[np.ndarray]) -> float:
    """Return the median, over the pairs that differ, of the mean square of a pair's non-zero differences."""
    squares = np.concatenate([np.square(rows).sum(1) / np.count_nonzero(rows, 1).clip(min=1) for rows in differences])
    return float(np.median(squares[squares > 0])) if squares.any() else 0.0


def _scaled(rows: np.ndarray, prior: float) -> np.ndarray:
    """Scale each pair's differences so that their sum is its statistic. Their squares and the prior then sum to 1."""
    lengths = np.sqrt(np.square(rows).sum(1, keepdims=True) + prior)
    return rows / np.where(lengths > 0, lengths, 1)


def _signs(n: int) -> Iterator[np.ndarray]:
    """Yield signs as arrays of (example, draw). The first draw is the observed one, so no p-value is 0."""
    if 2 ** (n - 1) <= SIGN_DRAWS:  # the last sign can stay fixed, because the tests are two-sided
        yield 1 - 2 * (np.arange(2 ** (n - 1)) >> np.arange(n)[:, None] & 1).astype(np.float32)
        return
    packed = keyed_rng("max-t").integers(256, size=(n, SIGN_DRAWS // 8), dtype=np.uint8)
    packed[:, 0] &= 0x7F
    size = max(1, MOST_CELLS // 8 // n)
    for start in range(0, packed.shape[1], size):
        yield (1 - 2 * np.unpackbits(packed[:, start : start + size], axis=1).view(np.int8)).astype(np.float32)


def _counts(n: int) -> Iterator[np.ndarray]:
    """Yield how often each example is drawn into each bootstrap sample, as arrays of (example, draw)."""
    size = max(1, MOST_CELLS // 4 // n)
    return (_some_counts(n, start, min(size, RESAMPLES - start)) for start in range(0, RESAMPLES, size))


@lru_cache(4)  # a report tests many rankings of the same size
def _some_counts(n: int, first: int, draws: int) -> np.ndarray:
    rng = keyed_rng("max-t resamples")
    rng.bit_generator.advance(first * n)  # type: ignore[attr-defined]
    cells = (n * rng.random((draws, n))).astype(int) * draws + np.arange(draws)[:, None]
    return np.bincount(cells.ravel(), minlength=n * draws).reshape(n, draws).astype(np.float32)
