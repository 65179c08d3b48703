"""stepwise-lrp against a plain loop that runs attnlrp on texts with real pad tokens."""

import math
from dataclasses import replace

import numpy as np
import pytest
import tiny

from cfbench.methods.relevance import attnlrp
from cfbench.methods.stepwise import stepwise_lrp


def picked_in_turn(item):
    units, picked = len(item.units), []
    for percent in (10, 20, 30, 40, 50):
        row = item.predictor.variant(item.encoded, [i not in picked for i in range(units)], "pad")
        (relevance,) = attnlrp([replace(item, encoded=replace(item.encoded, row=row))])
        ranking = [i for i in np.argsort(-relevance) if i not in picked]
        picked += ranking[: math.ceil(percent * units / 100) - len(picked)]
    return picked


@pytest.mark.parametrize("unit", ["token", "word"])
def test_units_are_ranked_in_the_order_in_which_they_are_taken_out(unit):
    items = tiny.items(tiny.predictor("bert"), ["Good", "A naïve film.", *tiny.TEXTS[:4]], unit=unit)
    orders = [np.argsort(-scores)[: math.ceil(len(scores) / 2)].tolist() for scores in stepwise_lrp(items)]
    assert orders == list(map(picked_in_turn, items))


def test_one_step_ranks_as_attnlrp_does_and_ten_leave_no_unit_without_a_score():
    items = tiny.items(tiny.predictor("llama"), ["Good", *tiny.TEXTS[:2]])
    for own, plain in zip(stepwise_lrp(items, steps=1), attnlrp(items), strict=True):
        assert own == pytest.approx(0.49 * plain / np.abs(plain).max(), abs=1e-5)
    assert all(np.isfinite(scores).all() for scores in stepwise_lrp(items, steps=10))
