from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.calibration import MIDDLING, coverage, drop_coverage, false_findings, simulated
from cfbench.core.selection import LEVELS
from cfbench.results.comparisons import AllPairs
from cfbench.results.statistics import (
    continuous_estimate,
    difference_estimate,
    estimate,
    examples_needed,
    holm,
    share,
    sign_flip_p,
    spearman,
)

levels = st.sampled_from(LEVELS)


def test_the_interval_is_scipys_and_ignores_order():
    (values,) = simulated(np.random.default_rng(0), 200, MIDDLING)
    theirs = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert estimate(values).interval == pytest.approx(tuple(theirs), abs=0.2)
    assert estimate(values) == estimate(values[::-1])


@pytest.mark.parametrize(("hits", "n"), [(0, 7), (7, 7), (99, 100), (13, 50)])
def test_a_shares_interval_is_wilsons(hits, n):
    # Wilson's bounds are the two p that solve (hits / n - p)² = z² p (1 - p) / n.
    z, rate = 1.959964, hits / n
    bounds = np.sort(np.roots([1 + z**2 / n, -2 * rate - z**2 / n, rate**2]))
    assert share(hits, n).interval == pytest.approx(100 * bounds, abs=1e-4)


@given(st.lists(st.tuples(levels, levels), min_size=2, max_size=9))
def test_the_permutation_test_is_scipys_with_ties(pairs):
    a, b = np.array(pairs).T
    theirs = stats.permutation_test([a - b], np.sum, permutation_type="samples", n_resamples=np.inf)
    assert sign_flip_p(a - b) == pytest.approx(theirs.pvalue)


def test_the_permutation_test_stays_exact_on_many_examples():
    assert sign_flip_p([10] * 1100 + [-10] * 900 + [0] * 500) == pytest.approx(stats.binomtest(1100, 2000).pvalue)
    a, b = simulated(np.random.default_rng(1), 300, MIDDLING, MIDDLING)
    theirs = stats.permutation_test([a - b], np.sum, permutation_type="samples", n_resamples=5000, rng=0)
    assert sign_flip_p(a - b) == pytest.approx(theirs.pvalue, abs=0.03)


def scipys_p(differences, resamples=np.inf):
    return stats.permutation_test(
        [differences], np.sum, permutation_type="samples", n_resamples=resamples, rng=0
    ).pvalue


@pytest.mark.parametrize("scale", [0.4, 1 / 3, np.pi, 1e-300, 1e300])
def test_the_permutation_test_ignores_the_scale(scale):
    assert sign_flip_p([scale] * 100) == pytest.approx(2 * 0.5**100, rel=1e-9, abs=0)
    assert sign_flip_p([scale] * 60 + [-scale] * 40) == pytest.approx(stats.binomtest(60, 100).pvalue)


@given(st.lists(st.tuples(st.integers(-40, 40), st.integers(1, 7)), min_size=2, max_size=9))
def test_the_permutation_test_is_scipys_on_means_over_seeds(fractions):
    # scipy gets whole numbers, so that rounding can't break its ties.
    theirs = scipys_p([total * 420 // seeds for total, seeds in fractions])
    assert sign_flip_p([total / seeds for total, seeds in fractions]) == pytest.approx(theirs)


@pytest.mark.parametrize("n", [2, 7, 12])
def test_the_permutation_test_is_scipys_on_any_real_numbers(n):
    differences = np.random.default_rng(n).normal(0.1, 0.2, n)
    for own in (differences, [*differences, -differences[0], 0], [*differences, 1e6], [10**12, *range(-1, n)]):
        assert sign_flip_p(own) == pytest.approx(scipys_p(own))


def test_the_permutation_test_estimates_many_real_numbers_in_any_order():
    differences = np.random.default_rng(0).normal(0.02, 0.2, 100)
    assert sign_flip_p(differences) == pytest.approx(scipys_p(differences, 20_000), abs=0.01)
    assert sign_flip_p(differences) == sign_flip_p(-differences[::-1])
    assert 0 < sign_flip_p([1e9, *np.abs(differences)]) < 1e-4


@pytest.mark.parametrize("shift", [0, 0.3, 0.6, 1, 2, 50])
@pytest.mark.parametrize("freedom", [1, 3, 100])
def test_the_approximation_is_close_to_counting_all_signs_even_with_outliers(shift, freedom, monkeypatch):
    differences = np.random.default_rng(freedom).standard_t(freedom, 34) + shift
    approximate = sign_flip_p(differences)
    monkeypatch.setattr("cfbench.results.statistics.MOST_COUNTED", 34)
    exact = sign_flip_p(differences)
    assert approximate == pytest.approx(exact, rel=0.02, abs=1e-4)


@pytest.mark.parametrize("estimator", [continuous_estimate, difference_estimate])
def test_the_interval_of_continuous_values(estimator):
    values = np.random.default_rng(0).normal(3, 2, 200)
    assert estimator(values).interval == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), abs=0.02)
    assert estimator(values) == estimator(values[::-1])
    assert estimator(np.full(4, np.pi)) == estimator(np.full(1, np.pi)) == (np.pi, (np.pi, np.pi))
    assert np.isfinite(estimator(np.array([0] * 19 + [np.pi])).interval).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_one_large_win_does_not_stretch_a_significant_gains_interval_across_zero(sign):
    differences = sign * np.append(np.random.default_rng(0).normal(0.3, 0.6, 99), 25)
    test = AllPairs({"a": np.zeros(100), "b": differences}).pair("a", "b")
    near, far = sorted(sign * end for end in test.gain.interval)
    student = sorted(sign * end for end in stats.ttest_1samp(differences, 0).confidence_interval())
    assert test.p_value < 0.001
    assert 0 < near == pytest.approx(student[0]) and far > student[1]


def test_intervals_of_drops_and_gains_cover_the_truth():
    covered = drop_coverage(50, 1000)
    assert 93 <= covered["drop"] <= 97 and 93 <= covered["gain"] <= 97


def test_the_permutation_test_without_differences_or_with_broken_ones():
    assert sign_flip_p([]) == sign_flip_p([0.0, 0.0]) == 1
    for broken in (np.nan, np.inf):
        with pytest.raises(ValueError, match="finite"):
            sign_flip_p([1, broken])


@pytest.mark.filterwarnings("ignore::scipy.stats.ConstantInputWarning")
@given(st.lists(st.tuples(levels, levels), min_size=2, max_size=9))
def test_spearman_is_scipys_with_ties(pairs):
    a, b = np.array(pairs).T
    assert spearman(a, b) == pytest.approx(stats.spearmanr(a, b).statistic, nan_ok=True)


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert (holm([0.6, 0.7]).tolist(), holm([]).tolist()) == ([1, 1], [])


def test_intervals_cover_95_percent():
    assert all(93 <= percent <= 97 for percent in coverage(100, 2000).values())


def test_equal_methods_are_seldom_called_different():
    sizes = np.array([10, 10, 10, 20, 20, 30, 30, 40, 40, 10, 20, 0])
    assert 0.03 < np.mean([sign_flip_p(sizes * signs) < 0.05 for signs in product((-1, 1), repeat=12)]) <= 0.05
    # Without the correction it would be a third. The margin is two standard errors of this many runs.
    assert all(1 < percent <= 5 + 2 for percent in false_findings(7, 500).values())


def test_the_examples_needed_find_the_difference_four_times_in_five():
    rng, better = np.random.default_rng(0), [0.4, 0.2, 0.15, 0.1, 0.15]
    differences = np.subtract(*simulated(rng, 50_000, MIDDLING, better))
    n = examples_needed(4, differences.std())
    found = [sign_flip_p(rng.choice(differences, n)) < 0.05 for _ in range(500)]
    assert np.mean(found) == pytest.approx(0.8, abs=0.06)
    assert (examples_needed(0, 10), examples_needed(10, 0)) == (None, 6)
    assert sign_flip_p([10] * 5) > 0.05 > sign_flip_p([10] * 6)
