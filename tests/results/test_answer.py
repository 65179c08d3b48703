import made_up
import numpy as np
import pytest
from scipy import stats

from cfbench.core.text import Span
from cfbench.results.answer import answer, breakdown, recommend
from cfbench.results.boards import make_boards
from cfbench.results.comparisons import AllPairs
from cfbench.results.schema import About, Cost, Fitness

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


def test_a_cheaper_method_is_recommended_only_when_it_is_shown_to_be_nearly_as_good():
    def found(repeats):
        flips = {
            "best": (BEST, 900),
            "near": (NEAR, 90),
            "file": (NEAR, None),
            "poor": (POOR, 9),
            "random": (RANDOM, 0),
        }
        return answer(board(**{name: (own * repeats, tokens) for name, (own, tokens) in flips.items()}))

    assert (found(1).method, found(1).best, found(1).tied) == ("best", "best", ["near", "best", "file"])
    assert "not shown to be: near." in found(1).reasons and "No editor ran" in str(found(1))
    # near is behind by 0.25 with a deviation of 9.9, and a tenth of the best's gain of 30 is allowed.
    large, behind = found(3), np.subtract(NEAR * 3, BEST * 3)
    variance = (((behind - 0.25) ** 2).sum() + 30**2) / 119
    assert large.method == "near" and large.distance < 3
    assert large.distance == pytest.approx(0.25 + stats.t.ppf(1 - 0.05 / 3, 119) * np.sqrt(variance / 120))


def test_a_method_that_calls_the_model_itself_is_not_free():
    own = board(best=(BEST * 3, 90), direct=(NEAR * 3, 0), random=(RANDOM * 3, 0))
    assert answer(own).method == "direct"
    own.rankings[0].results["direct"].summary.cost.seconds = 50
    assert answer(own).method == "best"


def test_without_a_significant_gain_it_says_how_many_examples_are_needed():
    # Gains of 20 and -5 on ten examples are 0.57 deviations, whose lower 80% bound is 0.28: (2.8 / 0.28)² + 2.
    found = answer(board(mine=([10, 35] * 5, 9), random=([30, 30] * 5, 0)))
    assert (found.method, found.examples_needed) == (None, 101) and "--limit 101" in found.reasons
    assert answer(board(mine=([30, 50] * 20, 9), random=([30] * 40, 0))).examples_needed is None
    assert answer(board(mine=(BEST, 9))).headline == "Not enough evidence."


def test_there_is_no_winner_that_does_not_beat_the_blind_baseline():
    own = board(best=(BEST, 9), lexicon=(NEAR, 0), random=(RANDOM, 0))
    own.rankings[0].results["lexicon"].summary.about = About(blind=True)
    assert answer(own).method is None and "no method beats lexicon" in answer(own).reasons


def test_there_is_no_winner_under_an_editor_that_does_not_steer():
    own = board(best=(BEST, 9), random=(RANDOM, 0))
    fitness = Fitness(examples=50, toward_foil=20, toward_target=18, p_value=0.5, out_of_distribution=None)
    own.rankings[0].results["best"].summary.results["erase"].fitness = fitness
    assert (answer(own).method, answer(own).headline) == (None, "No winner: a check failed.")


def test_the_stated_distance_holds_when_the_best_of_equal_looking_methods_is_picked():
    rng, true_means, held = np.random.default_rng(0), np.array([0, 0.1, 0.2, 0.3, 0.4]), []
    for _ in range(200):
        losses = {str(i): mean + rng.standard_t(5, 20) for i, mean in enumerate(true_means)}
        found = recommend(AllPairs(losses | {"random": 3 + rng.normal(size=20)}), [], dict.fromkeys(losses, 1))
        held.append(true_means[int(found.method)] <= found.distances[found.method])
    assert np.mean(held) >= 0.95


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


def test_a_group_of_all_examples_has_the_rankings_own_interval_of_a_gain_in_drop():
    margins = -np.random.default_rng(0).lognormal(size=(40, 2))
    (own,) = make_boards([made_up.with_margins("a", margins.tolist()), made_up.with_margins("random", [[1, 1]] * 40)])
    (row,) = (row for row in breakdown(own) if (row["by"], row["method"]) == ("class", "a"))
    assert (row["gain_low"], row["gain_high"]) == pytest.approx(own.rankings[0].tests.pair("a", "random").gain.interval)


@pytest.mark.parametrize(
    ("available", "advice"),
    [(10, "only 10 can be evaluated."), (60, "To use all of those, give --limit 60."), (101, "try --limit 101.")],
)
def test_no_limit_beyond_the_table_is_advised(available, advice):
    own = board(mine=([10, 35] * 5, 9), random=([30, 30] * 5, 0))
    for summary in own.summaries:
        summary.config["available"] = available
    reasons = answer(own).reasons
    assert reasons.endswith(advice) and ("needs more rows" in reasons) == (available < 101)


def test_every_method_that_the_answer_names_comes_with_its_notice():
    few = board(mine=([10, 35] * 5, 9), random=([30, 30] * 5, 0))
    cheaper = board(best=(BEST, 900), mine=(NEAR, 90), random=(RANDOM, 0))
    for own in (few, cheaper):
        own.rankings[0].results["mine"].summary.about = About(notice="It is patented.")
        assert answer(own).method != "mine" and "mine: It is patented." in answer(own).cautions
