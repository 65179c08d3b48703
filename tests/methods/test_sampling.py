"""LIME, IME and exact Shapley values, on toy models whose answers are known."""

from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from scipy.spatial.distance import cosine

from cfbench.attribution.item import Item
from cfbench.attribution.sampling import Donors, donor_tokens
from cfbench.core.text import Content, Unit
from cfbench.methods import ime, lime, shapley
from cfbench.predictors.base import TransformerPredictor
from cfbench.predictors.interface import Capability, Encoded, Predictor, Row

PAD = 0


class Toy(Predictor):
    """Its tokens are digits, and the first label's probability is `function` of them."""

    capabilities = frozenset({Capability.TOKENS})
    stand_ins = {}
    feeder = SimpleNamespace(stand_ins={"pad": SimpleNamespace(id=PAD)})
    variant = TransformerPredictor.variant

    def __init__(self, function):
        super().__init__(["yes", "no"])
        self.function, self.asked = function, []

    def encode(self, content):
        digits = [(field, i, digit) for field, text in content.texts.items() for i, digit in enumerate(text)]
        row = Row(tuple(int(digit) for *_, digit in digits), (1,) * len(digits), (0,) * len(digits))
        units = [Unit(field, i, i + 1, digit) for field, i, digit in digits]
        return Encoded(content, "", row, units, [[i] for i in range(len(digits))])

    def _scores(self, rows):
        self.asked += [row.ids for row in rows]
        chances = np.array([self.function(np.array(row.ids)) for row in rows])
        return np.log(np.stack([chances, 1 - chances], axis=1))

    def item(self, text, donors=(), seed=0):
        content, *others = (Content.of(one if isinstance(one, dict) else {"text": one}) for one in (text, *donors))
        lenders = Donors(*donor_tokens(self, others)) if others else None
        return Item("id", self.encode(content), self, 0, 1, np.random.default_rng(seed), {}, lenders)


def entangled(x):
    """The first three tokens act only together or against each other; the fourth adds a little; the fifth is idle."""
    a, b, c, d = x[:4] == 1
    return 0.2 + 0.5 * (a and b) + 0.2 * (c != a) + 0.05 * d


def by_definition(function, text, baselines):
    """Each unit's mean gain over all orders and baselines."""
    full, values = np.array(list(map(int, text))), []
    for baseline in baselines:
        for order in permutations(range(len(text))):
            x, gains = np.array(list(map(int, baseline))), np.zeros(len(text))
            for i in order:
                before, x[i] = function(x), full[i]
                gains[i] = function(x) - before
            values.append(gains)
    return np.mean(values, axis=0)


def test_exact_shapley_values_are_those_of_the_definition():
    (found,) = shapley.shapley([Toy(entangled).item("11111")])
    np.testing.assert_allclose(found, by_definition(entangled, "11111", ["00000"]), atol=1e-12)
    np.testing.assert_allclose(found, [0.25, 0.25, 0, 0.05, 0], atol=1e-12)


def test_shapley_refuses_a_long_text_before_any_pass():
    toy = Toy(entangled)
    with pytest.raises(ValueError, match="13 units are over max_units=12"):
        shapley.shapley([toy.item("1" * 13)])
    assert not toy.asked


def test_ime_converges_to_the_exact_values():
    donors = ["22222", "12212", "21122"]
    exact = by_definition(entangled, "11111", donors)
    errors = [
        np.abs(ime.ime([Toy(entangled).item("11111", donors)], samples, samples)[0] - exact).max()
        for samples in (10, 3000)
    ]
    assert errors[1] < 0.01 and errors[1] < errors[0] / 3


def test_imes_allocation_beats_an_even_one_at_the_same_budget():
    text, donor = "1" * 12, "2" * 12  # eight more idle units
    exact = np.r_[by_definition(entangled, text[:4], [donor[:4]]), np.zeros(8)]

    def run(samples, extra):
        toy = Toy(entangled)
        found = ime.ime([toy.item(text, [donor], seed) for seed in range(60)], samples, extra)
        return np.square(np.array(found) - exact).mean(), len(toy.asked)

    (allocated, rows), (even, even_rows) = run(10, 10), run(20, 0)
    assert rows == even_rows == 60 * 2 * 20 * 12
    assert allocated < 0.6 * even


@pytest.mark.parametrize(
    ("deviations", "budget", "expected"),
    [([3, 1, 0], 8, [6, 2, 0]), ([0, 0], 6, [3, 3]), ([1, 1, 1], 4, [1, 2, 1]), ([2], 0, [0])],
)
def test_samples_go_by_standard_deviation(deviations, budget, expected):
    assert ime.allocate(np.array(deviations, dtype=float), budget).tolist() == expected


def test_a_donor_has_a_real_token_at_the_subjects_place_in_its_field():
    donors = [{"a": "2", "b": "333"}, {"a": "44", "b": "5"}]
    item = Toy(entangled).item({"a": "111", "b": "11"}, donors)

    def lent(subject):
        rows = item.donors.lend(item, np.full(30, subject), np.ones((30, 1, 5), bool))
        return {row.ids for (row,) in rows}

    first, second = (2, PAD, PAD, 3, 3), (4, 4, PAD, 5, PAD)
    assert [lent(subject) for subject in range(5)] == [{first, second}, {second}, {second}, {first, second}, {first}]


def test_lime_recovers_a_linear_model():
    weights = np.array([0.3, -0.2, 0.1, 0.0, 0.05, -0.1])
    toy = Toy(lambda x: 0.4 + weights @ x)
    np.testing.assert_allclose(lime.lime([toy.item("111111")], samples=5000)[0], weights, atol=1e-3)
    assert np.argsort(lime.lime([toy.item("111111")])[0]).tolist() == np.argsort(weights).tolist()


@pytest.mark.parametrize("width", [1, 0.25])
def test_lime_is_ridge_regression_under_its_kernel(width):
    toy = Toy(entangled)
    (found,) = lime.lime([toy.item("11111")], samples=2000, width=width)
    keeps, values = np.array(toy.asked), np.array([entangled(np.array(row)) for row in toy.asked])
    assert np.abs(np.bincount(keeps.sum(1), minlength=6) / 2000 - [0.2, 0.2, 0.2, 0.2, 0.2, 0]).max() < 0.03
    weights = np.sqrt(np.exp(-np.square([cosine(keep, np.ones(5)) if keep.any() else 1 for keep in keeps]) / width**2))
    design = np.c_[keeps, np.ones(2000)]
    solved = np.linalg.solve(design.T * weights @ design + np.diag([1] * 5 + [0]), design.T * weights @ values)
    np.testing.assert_allclose(found, solved[:5], atol=1e-9)


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_shapley_values_of_words_add_up_on_a_transformer(architecture):
    (item,) = tiny.items(tiny.predictor(architecture), ["A xqzv film, sadly"], unit="word")
    scores = item.scores([[1] * 5, [0] * 5], "pad")
    full, empty = np.exp(scores[:, item.target]) / np.exp(scores).sum(1)
    assert shapley.shapley([item])[0].sum() == pytest.approx(full - empty, abs=1e-5)
