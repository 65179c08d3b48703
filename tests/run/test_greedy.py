from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest

from cfbench.config.profile import NeutralSpec
from cfbench.core.selection import DEFAULT_LEVELS, LEVELS, Levels
from cfbench.run.greedy import aopc_bounds, oracle, run_together
from cfbench.run.search import Outcome


def sought(search, value):
    """`value` gives both the margin and the probability, from the set of replaced units."""

    def attempt(selections):
        return [Outcome({}, value(set(one.units)), value(set(one.units)), True, False, None) for one in selections]

    return run_together([(SimpleNamespace(), "erase", search)], attempt)[0]


def test_the_oracle_takes_what_helps_now_and_not_what_helped_alone():
    def margin(gone):  # 3 and 4 say the same
        return 8 - 5 * bool(gone & {3, 4}) - 2 * (7 in gone) - 1.5 * (1 in gone)

    walk = sought(oracle(10), margin)
    assert [(step.selected, step.margin) for step in walk.steps] == [([3], 3), ([3, 7], 1), ([1, 3, 7], -0.5)]
    assert walk.flipped_at == 30


@pytest.mark.parametrize(("units", "sizes"), [(1, [1] * 5), (3, [1, 1, 1, 2, 2]), (75, [8, 15, 23, 30, 38])])
def test_an_oracle_that_never_flips_fills_every_level(units, sizes):
    walk = sought(oracle(units), lambda gone: 10_000 - sum(gone))
    assert [step.selected for step in walk.steps] == [list(range(units - size, units)) for size in sizes]
    assert walk.flipped_at is None


def test_under_drop_the_oracle_goes_past_a_flip_and_tries_each_levels_own_edits():
    def attempt(selections):  # draw 0 makes unit 0 the most important, draw 1 unit 4, and draw 2 unit 2
        return [Outcome({}, -1.0 - ([0, 4, 2][one.draw] in one.units), None, True, False, None) for one in selections]

    search = oracle(6, Levels((1, 2, 3), are_counts=True), NeutralSpec(kind="neutral", model="m"), by_drop=True)
    (walk,) = run_together([(None, "neutral", search)], attempt)
    assert [(step.selected, step.margin) for step in walk.steps] == [([0], -2), ([0, 4], -2), ([0, 2, 4], -2)]


def test_a_missing_outcome_ends_a_search():
    assert run_together([(None, "erase", oracle(4))], lambda selections: [None] * len(selections)) == [None]


def aopcs(value, units, order):
    tops = [set(DEFAULT_LEVELS.select(list(order), level)) for level in LEVELS]
    return [np.mean([1 - value(gone) for gone in sets]) for sets in (tops, [set(range(units)) - top for top in tops])]


@pytest.mark.parametrize("units", [1, 2, 5, 6])
def test_a_wide_beam_finds_the_extremes_of_all_orders(units):
    table = np.random.default_rng(units).random(2**units)

    def value(gone):
        return table[sum(2**unit for unit in gone)]

    every = np.array([aopcs(value, units, order) for order in permutations(range(units))])
    bounds = sought(aopc_bounds(units, 1.0, beams=20), value)
    assert bounds.comprehensiveness == pytest.approx((every[:, 0].min(), every[:, 0].max()))
    assert bounds.sufficiency == pytest.approx((every[:, 1].min(), every[:, 1].max()))


def test_one_beam_sorts_a_long_additive_text():
    weights = np.random.default_rng(0).normal(size=43) / 50

    def value(gone):
        return 1 - weights[sorted(gone)].sum()

    best, worst = (aopcs(value, 43, np.argsort(sign * weights)) for sign in (-1, 1))
    bounds = sought(aopc_bounds(43, 1.0, beams=1), value)
    assert bounds.comprehensiveness == pytest.approx((worst[0], best[0]))
    assert bounds.sufficiency == pytest.approx((best[1], worst[1]))


def test_the_oracle_prefers_a_unit_that_loses_the_answer_to_one_that_only_makes_it_less_likely():
    def attempt(selections):
        return [Outcome({}, -0.5 - (2 in one.units), None, True, False, None, 6 in one.units) for one in selections]

    (walk,) = run_together([(None, "erase", oracle(10))], attempt)
    assert (walk.flipped_at, walk.steps[0].selected) == (10, [6])
