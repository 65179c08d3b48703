import made_up
import numpy as np
import pytest

from cfbench.leaderboard.standings import overall
from cfbench.results.boards import make_boards
from cfbench.results.comparisons import AllPairs, bands_of, wins_over_runs
from cfbench.results.schema import Cost


def run(weights, name="model", **flips):
    return [made_up.result(method, [flip], name=name, weights=weights) for method, flip in flips.items()]


def test_gains_by_hand():
    first, second = run("1", a=10, b=20, c=20, random=40), run("2", "other", b=10, c=20, random=20)
    found = overall(make_boards(first + second + run("3", d=10, random=50)))  # the last has other weights
    # The others need 10 less in the second run, so a would need 0 there. Its mean is then 5, and random's is 30.
    assert [(one.method, one.gain) for one in found] == [("a", 25), ("b", 15), ("c", 10), ("random", 0), ("d", None)]


def test_a_method_does_not_look_cheap_for_skipping_the_long_texts():
    results = run("1", cheap=10, costly=10, random=50) + run("2", "other", cheap=10, random=50)
    for result, tokens in zip(results, (10, 160, 0, 1000, 0), strict=True):
        result.summary.cost = Cost(forward_tokens=tokens, backward_tokens=0, seconds=0)
    costs = {one.method: one.costs.get("tokens") for one in overall(make_boards(results))}
    assert costs == {"cheap": 100, "costly": 1600, "random": 0}


def test_a_method_loses_nothing_by_also_running_among_the_best():
    everyone = run("1", a=10, b=20, c=30, d=40, random=50)
    alone, with_more = (overall(make_boards(everyone + more)) for more in ([], run("2", "other", a=10, b=20)))
    assert [one[:3] for one in alone] == [one[:3] for one in with_more]


def run_of_40(name, **flips):
    return [made_up.result(method, own * 4, name=name, weights=name) for method, own in flips.items()]


def test_a_method_is_listed_below_one_that_is_significantly_better_although_it_won_more_tasks():
    narrow = {"a": [10] + [20] * 9, "b": [20] * 10, "random": [50] * 10}
    clear = {"a": [40] * 10, "b": [10] * 10, "random": [50] * 10}
    found = overall(make_boards(run_of_40("1", **narrow) + run_of_40("2", **narrow) + run_of_40("3", **clear)))
    assert [(one.method, one.band) for one in found] == [("b", (1, 1)), ("a", (2, 2)), ("random", (3, 3))]
    assert [one.gain for one in found] == pytest.approx([100 / 3, 24, 0])


def test_a_method_with_too_few_runs_is_tested_but_takes_no_place():
    usual = {"a": [20] * 10, "b": [30] * 10, "random": [50] * 10}
    boards = make_boards(run_of_40("1", **usual, once=[10] * 10) + run_of_40("2", **usual))
    assert [(one.method, one.band) for one in overall(boards)][:2] == [("once", (1, 1)), ("a", (2, 2))]
    found = overall(boards, min_runs=2)
    expected = [("a", (1, 1), 30), ("b", (2, 2), 20), ("random", (3, 3), 0), ("once", None, 40)]
    assert [(one.method, one.band, one.gain) for one in found] == expected
    assert found[-1].beats == {"a", "b", "random"}


def test_methods_that_beat_each_other_in_a_cycle_are_all_listed():
    pairs = ["ab", "bc", "ca"]
    results = [one for pair in pairs for one in run_of_40(pair, **{pair[0]: [10] * 10, pair[1]: [40] * 10})]
    assert [(one.method, one.beats) for one in overall(make_boards(results))] == [(a, {b}) for a, b in pairs]


@pytest.mark.parametrize("seed", range(3))
def test_approximate_bands_are_within_a_place_of_the_exact_ones(seed):
    rng = np.random.default_rng(seed)
    levels = {str(i): 10 + 10 * rng.binomial(4, 0.1 + 0.04 * i, 100) for i in range(12)}
    exact, near = AllPairs(levels).bands, bands_of(wins_over_runs([[levels]]))
    assert np.abs(np.subtract([exact[name] for name in near], list(near.values()))).max() <= 1 and near["11"][0] > 5


def test_the_same_examples_under_two_predictors_count_once():
    levels = {"a": np.array([10] * 3 + [20] * 5), "b": np.array([20] * 8)}  # p is about ¼
    assert bands_of(wins_over_runs([[levels] * 3]))["b"] == (1, 2)
    assert bands_of(wins_over_runs([[levels]] * 3 + [[{"b": levels["b"], "c": levels["b"]}]])) == {
        "a": (1, 2),
        "b": (2, 3),
        "c": (1, 3),
    }
