"""Paired comparisons of methods, and the ranks that follow from them.

`AllPairs` is the one family of tests behind a ranking's ranks, stars and recommendation. Methods may have run different
numbers of examples. A pair is compared on the examples that both have.

`planned_sizes` are the sample sizes at which a run could have stopped a method. Looking at the results several times
gives chance several tries, so each round may use only a share of ALPHA.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np

from cfbench.core.digests import keyed_rng
from cfbench.results.schema import Finding, with_interval
from cfbench.results.statistics import (
    ALPHA,
    Estimate,
    difference_estimate,
    examples_needed,
    holm,
    is_discrete,
    sign_flip_p,
)

MOST_EXACT = 60  # the most methods that are ranked by exact tests; their 1,770 pairs take about a second
# Each method's value on each example, with the examples in one order. Lower is better: the values are first-flip levels
# or negated drops. NaN means that the method did not run the example.
Losses = Mapping[str, np.ndarray]
Bands = dict[str, tuple[int, int]]  # each method's best and worst possible rank
Wins = dict[str, set[str]]  # for each method, those that it is significantly better than


class PairTests(NamedTuple):
    """One value for each pair of methods, in the order of `np.triu_indices`."""

    leads: np.ndarray  # positive if the pair's first method has the lower values
    p_values: np.ndarray  # two-sided, and corrected for all pairs


@dataclass
class Comparison:
    """A paired test of how far `method`'s loss is below `other`'s."""

    method: str
    other: str
    differences: np.ndarray  # on the examples that both have
    p_value: float
    tests: int  # the number of tests that were corrected together

    @cached_property
    def gain(self) -> Estimate:
        return difference_estimate(self.differences)

    @cached_property
    def p_uncorrected(self) -> float:
        # The two p-values may be computed in different ways, so their errors could put them in the wrong order.
        return min(sign_flip_p(self.differences), self.p_value)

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


def comparison_columns(comparison: Comparison | None, is_brief: bool = False) -> Finding:
    """Return a comparison's gain, interval and p-values as the columns of a report row."""
    if comparison and is_brief:
        return {"gain": math.fsum(comparison.differences) / len(comparison.differences), "p_value": comparison.p_value}
    test = {key: getattr(comparison, key, None) for key in ("p_value", "p_uncorrected", "significant")}
    return with_interval("gain", comparison.gain if comparison else None) | test


def compare(losses: Losses, pairs: Sequence[tuple[str, str]]) -> list[Comparison]:
    """Test each (method, other) pair of first-flip levels, and correct the p-values together by Holm's method."""
    differences = [_differences(losses, *pair) for pair in pairs]
    tests = zip(pairs, differences, holm(list(map(sign_flip_p, differences))).tolist(), strict=True)
    return [Comparison(*pair, difference, p_value, len(pairs)) for pair, difference, p_value in tests]


def adjusted_means(losses: Losses) -> dict[str, float]:
    """Return each method's mean loss over all the examples, allowing for how hard the ones that it did not run are.

    The means come from a least-squares fit of loss = method effect + example effect. A method that ran every example
    gets its plain mean.
    """
    table = _table(losses)
    if not (missing := np.isnan(table)).any():
        return {method: math.fsum(values.tolist()) / max(len(values), 1) for method, values in losses.items()}
    table = table[:, ~missing.all(0)]
    table = table[:, np.lexsort(table)]  # so that rounding does not depend on the examples' order
    present = ~np.isnan(table)
    weights = present / present.sum(0)
    # The normal equations of the method effects, after the example effects are eliminated.
    system, deviations = np.diag(present.sum(1)) - weights @ present.T, np.nansum(table - np.nanmean(table, 0), 1)
    effects = np.linalg.lstsq(system, deviations, rcond=1e-10)[0][:, None]
    filled = np.where(present, table, effects + np.nanmean(table - effects, 0))
    # The last digits are rounded off, so that equal methods stay tied.
    means = {
        method: float(f"{math.fsum(row) / len(row):.12g}")
        for method, row in zip(sorted(losses), filled.tolist(), strict=True)
    }
    return {method: means[method] for method in losses}


def means_over_runs(runs: Sequence[Losses]) -> dict[str, float]:
    """Return the `adjusted_means` over the examples of all the runs, whose losses must be on one scale."""
    if not (methods := sorted({method for losses in runs for method in losses})):
        return {}
    table = np.hstack([_padded_table(losses, methods) for losses in runs if losses])
    return adjusted_means(dict(zip(methods, table, strict=True)))


def best_first(losses: Losses) -> list[str]:
    means = adjusted_means(losses)
    return sorted(losses, key=lambda method: (means[method], method))


@dataclass(eq=False)
class AllPairs:
    """Tests of every pair of methods, with p-values that are corrected for all pairs together."""

    losses: Losses
    planned_sizes: Sequence[int] = ()

    @cached_property
    def order(self) -> list[str]:
        return best_first(self.losses)

    @cached_property
    def _tests(self) -> PairTests:
        """The methods go in order of name."""
        table = _table(self.losses)
        if not _takes_holm(table, self.planned_sizes):
            return _max_t(table, self.planned_sizes)
        if len(table) > MOST_EXACT and _are_whole_levels(table):
            return _normal_holm([table[None]])
        differences = [other - own for own, other in combinations(table, 2)]
        return PairTests(np.array([own.sum() for own in differences]), holm(list(map(sign_flip_p, differences))))

    @cached_property
    def _p_values(self) -> dict[tuple[str, str], float]:
        return dict(zip(combinations(sorted(self.losses), 2), self._tests.p_values.tolist(), strict=True))

    def pair(self, method: str, other: str) -> Comparison:
        p_value = self._p_values[min(method, other), max(method, other)]
        return Comparison(method, other, _differences(self.losses, method, other), p_value, len(self._p_values))

    def against(self, baseline: str | None) -> dict[str, Comparison]:
        """Compare every other method with the baseline, if it was run."""
        if baseline is None or baseline not in self.losses:
            return {}
        return {method: self.pair(method, baseline) for method in self.losses if method != baseline}

    @cached_property
    def pairs(self) -> list[Comparison]:
        """Every pair, naming first the method that is better on the examples that both have."""
        pairs = (self.pair(*names) for names in combinations(self.order, 2))
        return [self.pair(one.other, one.method) if math.fsum(one.differences) < 0 else one for one in pairs]

    @cached_property
    def wins(self) -> Wins:
        return _wins(sorted(self.losses), self._tests)

    @cached_property
    def bands(self) -> Bands:
        """Each method's best and worst possible rank: below all that beat it, and above all that it beats.

        With 95% confidence, the bands hold all the true ranks at once (Mogstad, Romano, Shaikh and Wilhelm 2023).
        """
        return bands_in_order(self.wins, self.order)


def wins_over_runs(samples: Sequence[Sequence[Losses]]) -> Wins:
    """Test all pairs of methods over several runs, whose losses must be on one scale.

    `samples` groups the runs that have the same examples. An example's differences in those runs are not independent,
    so they are summed first. Each pair of methods is compared on the runs and examples that have both.
    """
    methods = sorted({method for runs in samples for losses in runs for method in losses})
    if not methods:
        return {}
    arrays = [np.array([_padded_table(losses, methods) for losses in runs]) for runs in samples]
    are_levels = all(_are_whole_levels(_table(losses)) for runs in samples for losses in runs)
    return _wins(methods, (_normal_holm if are_levels else step_down)(arrays))


def _table(losses: Losses) -> np.ndarray:
    """Return the losses as an array of (method, example), with the methods in order of name."""
    return np.array([losses[method] for method in sorted(losses)], dtype=float) if losses else np.empty((0, 0))


def _padded_table(losses: Losses, methods: Sequence[str]) -> np.ndarray:
    """Return the losses as an array of (method, example), with a row of NaN for each method that the run lacks."""
    absent = np.full(len(next(iter(losses.values()))), np.nan)
    return np.array([losses.get(method, absent) for method in methods], dtype=float)


def _differences(losses: Losses, method: str, other: str) -> np.ndarray:
    return (losses[other] - losses[method])[~(np.isnan(losses[other]) | np.isnan(losses[method]))]


def _takes_holm(table: np.ndarray, planned_sizes: Sequence[int]) -> bool:
    """Return whether these are first-flip levels on one fixed sample.

    Their pairs get exact tests with Holm's correction, on which the published ranks by mask % are based.
    """
    return len(set(planned_sizes)) < 2 and bool((table > 0).all()) and is_discrete(table)


def _are_whole_levels(table: np.ndarray) -> bool:
    return bool(((table > 0) & (table == np.rint(table))).all())


def _rounds(sizes: np.ndarray, planned_sizes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the round in which each sample size is reached, and that round's share of ALPHA.

    A round's share is its share of the examples, which is the linear spending function of Lan and DeMets.
    """
    planned = np.array(sorted(set(planned_sizes)) or [1])
    rounds = np.searchsorted(planned[:-1], sizes)
    return rounds, (np.diff(planned, prepend=0) / planned[-1])[rounds]


def _max_t(table: np.ndarray, planned_sizes: Sequence[int]) -> PairTests:
    """Test each pair in the round in which its first method stopped, on the table as it was in that round.

    The columns are not in sampling order, but the methods that stopped in a round show which examples it had.
    """
    present = ~np.isnan(table)
    rounds, shares = _rounds(present.sum(1), planned_sizes)
    first, second = np.triu_indices(len(table), 1)
    stopped_first = np.where(rounds[first] <= rounds[second], first, second)
    leads, p_values = np.zeros(len(first)), np.ones(len(first))
    for round_ in np.unique(rounds[stopped_first]):
        tests, due = step_down([table[None, :, present[rounds <= round_].any(0)]]), rounds[stopped_first] == round_
        leads[due], p_values[due] = tests.leads[due], tests.p_values[due]
    return PairTests(leads, np.minimum(p_values / shares[stopped_first], 1))


def _normal_holm(samples: Sequence[np.ndarray]) -> PairTests:
    """Test all pairs by the permutation test's normal approximation, with Holm's correction.

    It takes the samples of `step_down`, but only whole levels, and a method must have all of a run's examples or none.
    """
    from scipy.special import ndtr

    methods = samples[0].shape[1]
    leads, squares, step = np.zeros((methods, methods)), np.zeros((methods, methods)), 0
    for rows in map(np.nan_to_num, samples):
        both = [np.outer(present := matrix.any(1), present) for matrix in rows]
        for matrix, shared in zip(rows, both, strict=True):
            leads += shared * (matrix.sum(1) - matrix.sum(1)[:, None])
            step = np.gcd(step, np.gcd.reduce(matrix.astype(int), axis=None))
            for other, other_shared in zip(rows, both, strict=True):
                diagonal = (products := matrix @ other.T).diagonal()
                squares += shared * other_shared * (diagonal + diagonal[:, None] - products - products.T)
    first, second = np.triu_indices(methods, 1)
    lead, spread = leads[first, second], np.sqrt(squares[first, second].clip(min=1))
    # Changing one sign moves the sum by at least two steps, so the continuity correction is one step.
    return PairTests(lead, holm(2 * ndtr(-(np.abs(lead) - step).clip(min=0) / spread)))


def _wins(methods: Sequence[str], tests: PairTests) -> Wins:
    wins: Wins = {method: set() for method in methods}
    for pair, lead, p_value in zip(combinations(methods, 2), *tests, strict=True):
        if p_value < ALPHA and lead:
            winner, loser = pair if lead > 0 else reversed(pair)
            wins[winner].add(loser)
    return wins


def bands_of(wins: Wins) -> Bands:
    losses = Counter(other for beaten in wins.values() for other in beaten)
    return {method: (1 + losses[method], len(wins) - len(beaten)) for method, beaten in wins.items()}


def bands_in_order(wins: Wins, order: Sequence[str]) -> Bands:
    """Return the bands among the methods in `order`, each widened to include the method's place there.

    With unequal samples, a pair's shared examples can disagree with the overall order.
    """
    bands = bands_of({method: wins[method].intersection(order) for method in order})
    return {method: (min(bands[method][0], i), max(bands[method][1], i)) for i, method in enumerate(order, 1)}


# Step-down max-t tests of all pairs of methods at once (Westfall and Young 1993; Romano and Wolf 2005).
#
# A pair's statistic is the sum of its differences over the root of their sum of squares. That is an increasing function
# of the paired t statistic, and it is also defined when the differences have no variance. As in a moderated t test
# (Smyth 2004), a prior is then added to the sum of squares: a few squared differences of a typical pair's size. Without
# it, two methods with large differences only on rare examples would get a large statistic whenever those examples are
# missing. In a sample, that gives a false positive. In the resamples, it raises the critical value so that no pair is
# significant.
#
# The statistic is tested against two null distributions, and the larger p-value counts:
# - Giving each example a random sign is exact on any number of examples, but only if the differences are symmetric.
# - Resampling the examples (the bootstrap-t) allows for skewed differences, but needs more examples.
# All pairs get the same signs and the same resamples, which keeps the correlation between them.
#
# If one method of a pair is clearly ahead, only the resamples that favour it count (Hansen 2005). Otherwise a few very
# large wins would count against their winner, since the resamples that miss them seem to favour the loser strongly.
# The p-value is still at least twice the pair's own one-sided p-value, so that the test stays two-sided.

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


def step_down(samples: Sequence[Sample]) -> PairTests:
    """Test every pair of methods on the examples that both have. An example's differences are summed over its runs."""
    samples = [_in_value_order(sample) for sample in samples]
    n, pairs = sum(sample.shape[2] for sample in samples), np.transpose(np.triu_indices(samples[0].shape[1], 1))
    if not n or not len(pairs):
        return PairTests(np.zeros(len(pairs)), np.ones(len(pairs)))
    prior = PRIOR_EXAMPLES * _typical_square(_pair_differences(samples, pairs, n))
    leads = np.concatenate([_scaled(rows, prior).sum(1) for rows in _pair_differences(samples, pairs, n)])
    weakest_first = np.argsort(np.abs(leads), kind="stable")
    thresholds = (np.abs(leads[weakest_first]) - TIE).astype(np.float32)
    # For each pair, the sign of a clear lead, or else 0. The bound is Hansen's.
    clear_sides = (np.sign(leads) * (np.square(leads) > 2 * math.log(math.log(max(n, 3)))))[weakest_first]

    def shares(statistics: Statistics, draws: Iterator[np.ndarray], sides: list[float]) -> np.ndarray:
        """For each pair, the share of the draws in which it or a weaker pair reaches its observed statistic."""
        exceeded, own, count = np.zeros(len(pairs)), np.zeros(len(pairs)), 0
        for weights in draws:
            count, largest = count + weights.shape[1], np.zeros(weights.shape[1], np.float32)
            parts = _pair_differences(samples, pairs[weakest_first], n)
            by_pair = chain.from_iterable(statistics(_scaled(rows, prior), weights) for rows in parts)
            for pair, (drawn, side, threshold) in enumerate(zip(by_pair, sides, thresholds, strict=True)):
                sizes = side * drawn if side else np.abs(drawn)
                own[pair] += 2 * np.count_nonzero(sizes >= threshold) if side else 0
                exceeded[pair] += np.count_nonzero(np.maximum(largest, sizes, out=largest) >= threshold)
        return np.maximum(exceeded, own).clip(max=count) / count

    by_signs = shares(_with_signs, _signs(n), [0] * len(pairs))
    both = np.maximum(by_signs, shares(_resampled, _counts(n), clear_sides.tolist()))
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


def _pair_differences(samples: Sequence[Sample], pairs: np.ndarray, n: int) -> Iterator[np.ndarray]:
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


# Stopping early: growing a sample in planned rounds, and stopping each method once its rank is clear

MOST_ROUNDS = 5
SMALLEST_ROUND = 25  # with fewer examples, a method can seldom be told from all the others


def planned_sizes(limit: int) -> list[int]:
    """Return the sample size after each round. Each round doubles the sample, and the last one reaches `limit`."""
    halved = (-(-limit // 2**times) for times in range(MOST_ROUNDS - 1, 0, -1))
    return [*(size for size in halved if size >= SMALLEST_ROUND), limit]


def unsettled(losses: Losses, planned_sizes: Sequence[int]) -> list[str]:
    """Return the methods that need the next round: those not yet significantly different from every other method.

    So a method stops only when no rival needs more of its examples. Later rounds do not undo its comparisons, because
    each is always judged on the values that were there in the round in which it stopped.
    """
    bands = bands_of(AllPairs(losses, planned_sizes).wins)
    is_short = {method: np.isfinite(own).sum() < max(planned_sizes, default=0) for method, own in losses.items()}
    return [method for method in losses if bands[method][0] < bands[method][1] and is_short[method]]
