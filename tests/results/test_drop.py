import json
from pathlib import Path

import made_up
import numpy as np
import pytest
from made_up import with_margins
from scipy import stats

from cfbench.core.errors import UserError
from cfbench.leaderboard.standings import overall
from cfbench.results.answer import answer
from cfbench.results.boards import make_boards
from cfbench.results.files import LazyResult, audited, read_result, save_result, summary_path
from cfbench.results.findings import find_all

NEUTRAL = {"kind": "neutral", "model": "m", "edits": 2}


def repeated():
    """The drops are (1 + 3) / 2, (0.5 + 0) / 2 with one unscored edit, and 0 for a failure."""
    margins = [[[1, -1], [-1, -3]], [[0, None], [1, 1]], []]
    return with_margins("a", margins, levels=(1, 3), strategy="neutral", identity=NEUTRAL)


def dropping(method, drops, **options):
    return with_margins(method, [[1 - drop] * 2 for drop in drops], **options)


def test_figures_with_repeated_edits_by_hand():
    figures = repeated().summary.results["neutral"]
    assert (figures.drop, figures.mask_percent) == (0.75, 3)  # one edit below 0 is no flip, if their mean is not
    assert figures.flip_curve == {1: 0, 3: pytest.approx(100 / 3)}
    assert figures.classic["margin_change"].by_level == {1: -0.5, 3: -1}


def test_every_kind_of_result_gives_the_same_drops():
    result = repeated()
    result.records.reverse()
    save_result(Path("out"), result)
    path = summary_path(Path("out"), result.summary)
    for own in (result, LazyResult(path, result), LazyResult(path), audited(path), save_result(Path("out"), result)):
        assert own.drops("neutral").tolist() == [2, 0.25, 0]
        assert own.levels("neutral").tolist() == [3, 3, 3]


def test_a_summary_may_lack_its_drop_but_not_claim_another():
    save_result(Path("out"), result := repeated())
    content = json.loads((path := summary_path(Path("out"), result.summary)).read_text())
    content["results"]["neutral"]["drop"] = 5
    path.write_text(json.dumps(content))
    with pytest.raises(UserError, match="another drop"):
        read_result(path)
    del content["results"]["neutral"]["drop"], content["results"]["neutral"]["drop_ci"]
    path.write_text(json.dumps(content))
    assert audited(path).summary.results["neutral"].drop == 0.75


def test_an_audit_finds_a_missing_edit():
    margins = [[[1, 1], [1]]]
    save_result(Path("out"), result := with_margins("a", margins, strategy="neutral", identity=NEUTRAL))
    with pytest.raises(UserError, match="number of edits"):
        audited(summary_path(Path("out"), result.summary))


def test_drop_ranks_higher_first_and_tests_as_scipy_does():
    rng = np.random.default_rng(0)
    own, baseline = rng.normal(0.5, 0.1, 9), rng.normal(0.4, 0.1, 9)
    results = [dropping("random", baseline), dropping("z", own)]
    findings = find_all(make_boards(results))
    assert [(row["method"], row["ranked_by"]) for row in findings["rankings"]] == [("z", "drop"), ("random", "drop")]
    (row,) = findings["against_random"]
    truth = stats.permutation_test([own - baseline], np.mean, permutation_type="samples")
    assert (row["gain"], row["p_value"]) == pytest.approx((truth.statistic, truth.pvalue))
    assert find_all(make_boards(results, "mask_percent"))["against_random"][0]["gain"] == 0


def test_missing_drops_are_refused_if_asked_for_and_otherwise_named():
    results = [dropping("a", [2, 3]), with_margins("early", [[-1], [1, -1]], metric="mask_percent")]
    assert np.isnan(results[1].drops("erase")).tolist() == [True, False]
    (ranking,) = make_boards(results)[0].rankings
    assert (ranking.score.metric, ranking.lacking_drops) == ("mask_percent", ["early"])
    with pytest.raises(UserError, match=r"early lack.*--metric drop"):
        make_boards(results, "drop")


def test_the_overall_table_does_not_depend_on_a_models_scale():
    rng = np.random.default_rng(0)
    drops = rng.normal([[[0], [0.3], [1]], [[0], [1], [0.3]]], 1, (2, 3, 30))

    def standings(factor):
        results = [
            dropping(method, own * scale, name=str(model), weights=str(model))
            for model, scale in enumerate([1, factor])
            for method, own in zip(["random", "a", "b"], drops[model], strict=True)
        ]
        return {one.method: one for one in overall(make_boards(results))}

    plain, stretched = standings(1), standings(100)
    assert [one.band for one in plain.values()] == [one.band for one in stretched.values()]
    assert stretched["a"].gain == pytest.approx(np.mean([(run[1] - run[0]).mean() / run.std() for run in drops]))


@pytest.mark.parametrize(("lead", "is_beaten"), [(1, True), (-1, False)])
def test_a_blind_baseline_is_a_reference_and_never_the_answer(lead, is_beaten):
    noise = np.random.default_rng(0).normal(0, 0.1, (4, 20))
    results = [
        dropping("random", noise[0]),
        dropping("transfer", 2 + noise[1], blind=True),
        dropping("lexicon", 3 + noise[2], blind=True),
        dropping("mine", 3 + lead + noise[3]),
    ]
    (board,) = make_boards(results)
    (row,) = find_all([board])["against_blind"]
    assert (row["method"], row["other"]) == ("mine", "lexicon")
    assert row["gain"] == pytest.approx(lead + (noise[3] - noise[2]).mean())
    found = answer(board)
    assert (found.method, found.best, found.tied) == ("mine" if is_beaten else None, "mine", ["mine"])
    assert ("no method beats lexicon" in str(found)) != is_beaten


def test_an_editor_that_does_not_steer_is_not_asked_for_its_fitness():
    (board,) = make_boards([repeated()])
    assert find_all([board])["fitness"] == [] and "fitness" not in str(answer(board))
    assert "not steered" in board.rankings[0].description


def test_other_levels_are_named_as_the_reason_for_not_pairing():
    results = [made_up.result("a", [10, 20]), dropping("random", [1, 2])]
    (row,) = find_all(make_boards(results))["unpaired"]
    assert "--levels 10,20,30,40,50" in row["difference"] and "--top-k 1,2" in row["difference"]
