import made_up
import numpy as np
import pytest

from cfbench.analysis.boards import make_boards
from cfbench.analysis.comparisons import approximate_bands, between, rank_bands
from cfbench.analysis.overall import overall


def test_bordas_count_by_hand():
    first = [made_up.result(name, [flip]) for name, flip in (("a", 10), ("b", 20), ("c", 20), ("random", 40))]
    second = [made_up.result(name, [flip], name="other", weights="2") for name, flip in (("b", 10), ("random", 20))]
    retrained = [made_up.result(name, [flip], weights="3") for name, flip in (("d", 10), ("random", 50))]
    found = [(one.method, one.borda, one.gain) for one in overall(make_boards(first + second + retrained))]
    assert found == [("a", 100, 30), ("b", 75, 15), ("c", 50, 20), ("random", 0, None), ("d", None, 40)]


@pytest.mark.parametrize("seed", range(3))
def test_approximate_bands_are_within_a_place_of_the_exact_ones(seed):
    rng = np.random.default_rng(seed)
    levels = {str(i): 10 + 10 * rng.binomial(4, 0.1 + 0.04 * i, 100) for i in range(12)}
    exact, near = rank_bands(list(levels), between(levels)), approximate_bands([[levels]])
    assert np.abs(np.subtract(list(exact.values()), list(near.values()))).max() <= 1 and near["11"][0] > 5


def test_the_same_examples_under_two_predictors_count_once():
    levels = {"a": np.array([10] * 3 + [20] * 5), "b": np.array([20] * 8)}  # p is about ¼
    assert approximate_bands([[levels] * 3])["b"] == (1, 2)
    assert approximate_bands([[levels]] * 3 + [[{"b": levels["b"], "c": levels["b"]}]]) == {
        "a": (1, 2),
        "b": (2, 3),
        "c": (1, 3),
    }
