import made_up
import pytest

from cfbench.core.text import Span
from cfbench.results.answer import answer, breakdown
from cfbench.results.boards import make_boards
from cfbench.results.schema import Cost

BEST, NEAR, POOR, RANDOM = [10, 20] * 20, [20, 10] * 19 + [20, 20], [30, 20] * 20, [40, None] * 20


def board(**methods):
    results = []
    for name, (flips, tokens) in methods.items():
        results.append(result := made_up.result(name, flips))
        result.summary.cost = (
            None if tokens is None else Cost(forward_tokens=tokens, backward_tokens=0, seconds=tokens / 100)
        )
        for i, record in enumerate(result.records):
            record.units = [Span("text", 0, 1)] * (1 + i % 2)
    return make_boards(results)[0]


def test_the_answer_is_the_cheapest_method_that_cannot_be_told_from_the_best():
    found = answer(board(best=(BEST, 900), near=(NEAR, 90), file=(NEAR, None), poor=(POOR, 9), random=(RANDOM, 0)))
    assert (found.method, found.best, found.tied) == ("near", "best", ["near", "best", "file"])
    assert found.examples_needed > 40 and "No editor ran" in str(found)


def test_a_method_that_calls_the_model_itself_is_not_free():
    own = board(best=(BEST, 90), direct=(NEAR, 0), random=(RANDOM, 0))
    own.rankings[0].results["direct"].summary.cost.seconds = 50
    assert answer(own).method == "best"


def test_without_a_significant_gain_it_says_how_many_examples_are_needed():
    # Gains of 20 and -10: a mean of 5 and a deviation of 15.8, so (2.8 × 15.8 / 5)² + 2 examples.
    found = answer(board(mine=([10, 40] * 5, 9), random=([30, 30] * 5, 0)))
    assert (found.method, found.examples_needed) == (None, 81) and "--limit 81" in found.reasons
    assert answer(board(mine=([30] * 9, 9), random=([30] * 9, 0))).examples_needed is None
    assert answer(board(mine=(BEST, 9))).headline == "Not enough evidence."


def test_the_breakdown_by_hand():
    rows = {
        (row["by"], row["group"]): row
        for row in breakdown(board(best=(BEST, 9), random=(RANDOM, 0)))
        if row["method"] == "best"
    }
    assert {key: (row["examples"], row["mask_percent"]) for key, row in rows.items()} == {
        ("class", "yes"): (40, 15),
        ("length", "1 units"): (20, 10),
        ("length", "2 units"): (20, 20),
        ("prediction", "right"): (39, pytest.approx(590 / 39)),
        ("prediction", "wrong"): (1, 10),
    }
    assert (rows["class", "yes"]["gain"], rows["prediction", "wrong"]["gain"]) == (30, None)
