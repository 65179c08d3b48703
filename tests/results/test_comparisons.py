from itertools import combinations, product

import numpy as np
import pytest

from benchmarks.calibration import band_figures, in_rounds, simulated_drops
from cfbench.results import comparisons
from cfbench.results.comparisons import (
    AllPairs,
    adjusted_means,
    bands_of,
    best_first,
    compare,
    planned_sizes,
    unsettled,
    wins_over_runs,
)
from cfbench.results.statistics import sign_flip_p

NAN = np.nan


def drawn(n, *means, seed=0):
    return dict(zip("abcdefghijkl", simulated_drops(np.random.default_rng(seed), n, np.array(means)), strict=False))


def p_values(losses, planned=()):
    return {frozenset((pair.method, pair.other)): pair.p_value for pair in AllPairs(losses, planned).pairs}


@pytest.mark.parametrize("seed", range(3))
def test_max_t_is_the_larger_of_the_textbooks_permutation_and_bootstrap_tests(seed):
    losses = drawn(9, 0, 0.5, 2, 5, seed=seed)
    signs, pairs = np.array(list(product((1, -1), repeat=9))), list(combinations(losses, 2))
    resamples = np.random.default_rng(0).integers(9, size=(20_000, 9))
    prior = 4 * np.median([np.mean((losses[one] - losses[other]) ** 2) for one, other in pairs])

    def moderated_t(rows):
        return rows.sum(1) / np.sqrt((rows**2).sum(1) + prior)

    t, resampled, alone = {}, {}, dict.fromkeys(pairs, 0)
    for pair in pairs:
        differences = losses[pair[0]] - losses[pair[1]]
        t[pair] = np.abs(moderated_t(signs * differences))
        resampled[pair] = np.sign(differences.sum()) * moderated_t(differences[resamples] - differences.mean())
        if t[pair][0] > np.sqrt(2 * np.log(np.log(9))):
            alone[pair] = 2 * np.mean(resampled[pair] >= t[pair][0])
        else:
            resampled[pair] = np.abs(resampled[pair])
    expected, p = {}, 0
    while t:
        strongest = max(t, key=lambda pair: t[pair][0])
        largest = [np.max([null[pair] for pair in t], axis=0) for null in (t, resampled)]
        observed = t.pop(strongest)[0] - 1e-9
        expected[frozenset(strongest)] = p = max(p, alone[strongest], *(np.mean(one >= observed) for one in largest))
    for pair, p in p_values(losses).items():  # within three standard errors of the resampling
        assert p == pytest.approx(
            expected[pair], abs=2 / 512 + 3 * np.sqrt(2 * p * (1 - p / 2) / comparisons.RESAMPLES)
        )


def close_methods(rng):
    """Return the losses of `a` and `b`, which are almost the same, and of two much worse methods."""
    drops = rng.lognormal(1, 1.3, 80)
    return {"a": -drops, "b": -drops + rng.normal(0, 0.05, 80), "c": rng.normal(size=80), "d": rng.normal(size=80)}


@pytest.mark.parametrize("seed", range(3))
def test_one_pairs_outlier_does_not_hide_the_differences_of_other_pairs(seed):
    losses = close_methods(np.random.default_rng(seed))
    losses["b"][0] += 30
    assert AllPairs(losses).bands == {"a": (1, 2), "b": (1, 2), "c": (3, 4), "d": (3, 4)}


def test_a_few_very_large_wins_do_not_count_against_their_winner():
    rng = np.random.default_rng(0)
    drops = rng.uniform(0, 2, 50) + 15 * (np.arange(50) < 2)
    losses = {
        name: -share * drops + rng.normal(0, 0.3, 50) for name, share in (("good", 1), ("fair", 0.9), ("random", 0))
    }
    assert AllPairs(losses).bands["random"] == (3, 3)


@pytest.mark.parametrize("seed", range(3))
def test_a_lead_that_one_unseen_example_could_reverse_is_no_finding(seed):
    losses = close_methods(np.random.default_rng(seed))
    losses["b"] += 0.05
    losses["d"] += (losses["c"] - losses["d"]).mean() + 0.2  # an undecided pair that is of ordinary size
    assert AllPairs(losses).bands["a"] == (1, 2)


def test_two_methods_get_the_paired_permutation_test():
    (pair,) = AllPairs(losses := drawn(200, 0, 0.1)).pairs
    assert pair.p_value == pytest.approx(sign_flip_p(losses["a"] - losses["b"]), abs=0.025)  # three standard errors


def test_copies_of_a_method_do_not_raise_the_correction():
    losses = drawn(12, 0, 1)
    copies = p_values(losses | dict.fromkeys("cdef", losses["b"]))
    assert copies[frozenset("ab")] == p_values(losses)[frozenset("ab")] < 1 == copies[frozenset("bc")]


def test_pairs_without_variance():
    values = drawn(10, 0)["a"]
    losses = {"a": values, "b": values, "c": values + 1}
    assert AllPairs(losses).bands == {"a": (1, 2), "b": (1, 2), "c": (3, 3)}
    assert p_values(losses)[frozenset("ac")] == 2 / 2**10
    assert set(AllPairs({method: own[:5] for method, own in losses.items()}).bands.values()) == {(1, 3)}  # p is 1/16


def test_no_methods_one_method_and_one_example():
    assert (AllPairs({}).bands, AllPairs({}).pairs, unsettled({}, [25, 50]), bands_of(wins_over_runs([]))) == (
        {},
        [],
        [],
        {},
    )
    assert AllPairs(drawn(5, 0)).bands == {"a": (1, 1)}
    assert AllPairs(drawn(1, 0, 9)).bands == {"a": (1, 2), "b": (1, 2)}


def test_nothing_depends_on_order_or_on_the_size_of_chunks(monkeypatch):
    losses = drawn(60, 0, 0.2, 0.5, 0.6, 2)
    losses["e"][30:] = NAN
    shuffle = np.random.default_rng(0).permutation(60)
    shuffled = {method: losses[method][shuffle] for method in reversed(losses)}
    expected = p_values(losses, [30, 60]), adjusted_means(losses), AllPairs(losses).against("e")["a"].gain
    monkeypatch.setattr(comparisons, "MOST_CELLS", 200)
    assert (
        p_values(shuffled, [30, 60]),
        adjusted_means(shuffled),
        AllPairs(shuffled).against("e")["a"].gain,
    ) == expected


def test_a_pair_is_compared_on_the_examples_that_both_have():
    losses = {"a": np.array([10, 10, 20, NAN]), "b": np.array([NAN, 30, 30, 50])}
    (pair,) = compare(losses, [("a", "b")])
    assert (pair.differences.tolist(), pair.p_value) == ([20, 10], 0.5)


def test_a_method_gains_nothing_from_an_easy_sample():
    losses = {"a": np.array([1.0, 2, 30, 40]), "b": np.array([2, 3, NAN, NAN]), "c": np.array([4.0, 5, 33, 43])}
    assert adjusted_means(losses) == {"a": 18.25, "b": 19.25, "c": 21.25}
    assert best_first(losses) == ["a", "b", "c"]


def test_bands_hold_the_order_even_where_a_pairs_own_examples_disagree():
    shared = np.arange(20) < 10
    losses = {"a": np.where(shared, 0.0, 50), "b": np.where(shared, 1, NAN), "c": np.where(shared, 9.0, 0)}
    assert best_first(losses) == ["c", "b", "a"]
    bands = AllPairs(losses).bands
    assert all(bands[method][0] <= place <= bands[method][1] for place, method in enumerate(best_first(losses), 1))
    assert ("b", "c") in [(pair.method, pair.other) for pair in AllPairs(losses).pairs if pair.is_better]


@pytest.mark.parametrize("kind", ["drops", "levels"])
def test_the_bands_follow_from_the_pairs(kind):
    losses = drawn(80, 0, 0.1, 0.7, 0.8, 2, 4)
    if kind == "levels":
        losses = {method: 10 * np.rint(own + 2).clip(1, 5) for method, own in losses.items()}
    wins = [(pair.method, pair.other) for pair in AllPairs(losses).pairs if pair.is_better]
    assert wins and AllPairs(losses).bands == {
        method: (1 + sum(loser == method for _, loser in wins), 6 - sum(winner == method for winner, _ in wins))
        for method in losses
    }


def test_overall_bands_take_continuous_values_with_gaps():
    losses = drawn(60, 0, 0, 3, 6, seed=1)
    losses["d"][40:] = NAN
    assert (
        bands_of(wins_over_runs([[losses] * 3]))
        == AllPairs(losses).bands
        == {"a": (1, 2), "b": (1, 2), "c": (3, 3), "d": (4, 4)}
    )
    other = {"a": np.full(100, -9.5), "b": np.zeros(100)}
    assert bands_of(wins_over_runs([[losses], [other]]))["a"] == (1, 1)


def test_planned_sizes():
    assert [planned_sizes(limit) for limit in (1, 40, 100, 1000)] == [
        [1],
        [40],
        [25, 50, 100],
        [63, 125, 250, 500, 1000],
    ]


def test_each_round_spends_its_share_of_alpha():
    losses = {"a": np.full(10, 10.0), "b": np.full(10, 20.0)}
    for planned, share in (([10, 20, 40], 1 / 4), ([5, 10], 1 / 2), ([4, 12, 24], 1 / 3), ([10], 1)):
        assert AllPairs(losses, planned).pairs[0].p_value == pytest.approx(2 / 2**10 / share)
        assert AllPairs(losses, planned).against("b")["a"].p_value == pytest.approx(2 / 2**10 / share)


def test_only_methods_with_an_open_comparison_go_on():
    first_round = {method: np.append(own, [NAN] * 50) for method, own in drawn(50, 0, 0, 6).items()}
    assert unsettled(first_round, [50, 100]) == ["a", "b"]
    assert unsettled(drawn(100, 0, 0, 6), [50, 100]) == []  # the last round is over


@pytest.mark.parametrize("seed", range(10))
def test_a_method_that_stopped_keeps_its_single_rank(seed):
    planned = planned_sizes(200)
    stored = in_rounds(drawn(200, 0, 0.1, 0.8, 1.6, 2.4, 5, seed=seed), planned)
    by_id = np.random.default_rng(seed).permutation(200)
    bands = AllPairs({method: own[by_id] for method, own in stored.items()}, planned).bands
    stopped = [method for method, own in stored.items() if np.isnan(own).any()]
    assert stopped and all(bands[method][0] == bands[method][1] for method in stopped)


def test_bands_hold_all_true_ranks():
    figures = band_figures("drops", np.array([0, 0, 0, 1.5, 3]), 50, runs=200)
    assert min(figures["covered"], figures["covered with stopping"]) >= 95 - 3  # two standard errors
    assert figures["saved"] > 0


def test_bands_hold_all_true_ranks_when_differences_are_very_skewed():
    """Random signs alone hold them in about 70% of these runs."""
    assert band_figures("skewed", np.zeros(12), 20, runs=200)["covered"] >= 95 - 3
