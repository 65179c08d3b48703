"""Reports on answers, on a single level, and with the tables that accompany a ranking. The results are made up."""

import json
import re
import textwrap
import warnings
from pathlib import Path

import made_up
import numpy as np
import pytest

import cfbench.measures
from cfbench.core.text import Span
from cfbench.reports.tables import short_name
from cfbench.results import measure
from cfbench.results.boards import make_boards
from cfbench.results.files import joined, read_results, save_result
from cfbench.results.findings import find_all
from cfbench.results.schema import REVERSED, Planted, RuleCheck, Trajectory


@pytest.fixture(autouse=True)
def no_numerical_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def reports(cli, results):
    """Return the Markdown and the JSON, after making every other format and the site too."""
    for result in results:
        save_result(Path("results"), result)
    for line in ("report", "report --format html", "report --format latex", "leaderboard"):
        cli(line)
    return cli("report --format md").stdout, json.loads(cli("report --format json").stdout)


def with_control(result):
    for record in result.records:
        record.strategies["erase"].controls = {REVERSED: Trajectory()}
    return result


def test_flips_leave_out_given_answers_that_are_not_greedy_and_drop_counts_them(cli):
    margins, greedy = [[-3, -5], [-1.5, -1.5], [-9, -9]], [True, True, False]
    results = [
        with_control(made_up.with_answers(method, own, greedy, metric="mask_percent", strategy="erase"))
        for method, own in (("a", margins), ("random", [[-1, -1]] * 3))
    ]
    figures = results[0].summary.results["erase"]
    assert (figures.mask_percent, figures.flip_rate, figures.flip_curve) == (1.5, 50, {1: 50, 2: 50})
    assert figures.drop == pytest.approx((3 + 0.5 + 8) / 3) and results[0].summary.greedy_share == 2 / 3
    shown, found = reports(cli, results)
    assert "counted on only 2 of 3 examples" in shown and "66.7% of the given answers" in shown
    assert (found["against_random"][0]["examples"], found["against_random"][0]["gain"]) == (2, 0.5)
    assert found["controls"][0]["gain"] == 0.5 and found["right_and_wrong"] == []


def test_without_any_greedy_answer_flips_are_absent_and_drop_ranks(cli):
    results = [
        with_control(made_up.with_answers(method, [[-after] * 2] * 3, [False] * 3, metric="mask_percent"))
        for method, after in (("a", 5), ("random", 2))
    ]
    shown, found = reports(cli, results)
    first = found["rankings"][0]
    assert (first["ranked_by"], first["drop"], first["mask_percent"], first["flip_rate"]) == ("drop", 4, None, None)
    assert "so none can flip" in shown and "flip %" not in shown and not found["flip_curves"] + found["controls"]
    assert "log-probability" in shown and "margin" not in shown and "foil" not in shown


def test_one_level_gives_no_mask_size(cli):
    results = [
        with_control(made_up.with_margins(method, [[after]] * 6, levels=(1,)))
        for method, after in (("a", -1), ("random", 1))
    ]
    shown, found = reports(cli, results)
    assert "mask size" not in shown and found["rankings"][0]["mask_percent"] is None
    assert [row["metric"] for row in found["scores"]] == ["drop"]
    assert "because there is only one level" in cli("report --format md --metric mask_percent").stdout
    cli("report --output paper")
    assert not list(Path("paper/figures").glob("*flip-curves*"))


def test_top_k_drop_and_the_split_by_hand(cli):
    deleting = made_up.with_margins("a", [[0, -2], [-1, -3], [-2, -7]])  # only the first prediction is wrong
    deleting.summary.replacements = ["erase"]
    shown, found = reports(cli, [deleting, made_up.with_margins("random", [[1, 0]] * 3)])
    drops = [(row["k"], row["drop"], row["own_perturbation"]) for row in found["top_k_drop"]]
    assert drops == [(1, 2, True), (2, 5, True), (1, 0, False), (2, 1, False)]
    split = [(row["prediction"], row["examples"], row["score"], row["gain"]) for row in found["right_and_wrong"]]
    assert split[:2] == [("right", 2, 4.25, 3.75), ("wrong", 1, 2, 1.5)]
    assert "| a† | 2.00 [" in shown.partition("Top-k drop")[2] and "Right and wrong" in shown


def test_a_report_says_who_beats_the_blind_baseline_and_where_strategies_disagree(cli):
    noise, results = np.random.default_rng(0).normal(0, 0.1, (3, 12)), []
    for strategy, drops in (("erase", (3, 2, 1)), ("mask", (2, 3, 1))):
        for method, drop, shifts in zip(("a", "b", "overlap"), drops, noise, strict=True):
            margins = [[1 - drop + shift] * 2 for shift in shifts]
            results.append(made_up.with_margins(method, margins, strategy=strategy, blind=method == "overlap"))
    shown, found = reports(cli, results)
    (row,) = found["order_changes"]
    assert (row["first"], row["other_first"], row["rho_of_means"], row["reversed"]) == ("a", "b", 0.5, "a over b")
    assert "Significantly better than overlap under mask: b, a." in shown


def test_likelihoods_of_different_models_are_named_and_never_merged(cli):
    def judged(model, strategy):
        result = made_up.with_margins("a", [[1, 1]] * 3, strategy=strategy)
        for record in result.records:
            record.nll = 3
            for step in record.steps():
                step.nll = 4
        result.summary.ood_model = {"model": model}
        return made_up.recomputed(result)

    plain = made_up.with_margins("a", [[1, 1]] * 3, strategy="unk")
    assert joined(plain, judged("first", "erase")).summary.ood_model == {"model": "first"}
    shown, _ = reports(cli, [judged("first", "erase"), judged("second", "mask")])
    (row,) = find_all(make_boards(read_results([Path("results")])))["out_of_distribution"]
    assert (row["strategy"], row["ood_model"], row["percent"]) == ("mask", "second", 100)
    assert "those of second" in shown and list(Path("results").rglob("a.json.replaced-1"))


def test_the_classic_metrics_caption_explains_only_the_columns_that_are_shown(cli):
    shown, _ = reports(cli, [made_up.with_margins("a", [[0, -2]] * 3)])
    table = shown.partition("### Classic metrics")[2].partition("###")[0]
    assert "| strategy | method | margin |" in table
    assert "the margin column is the change in margin (lower is better)" in table
    assert not any(word in table for word in ("sufficiency", "comprehensiveness", "Normalised"))


def test_no_other_caption_explains_what_is_not_shown(cli):
    results = [with_control(made_up.result(method, [flip] * 3)) for method, flip in (("a", 10), ("b", 20), ("c", 30))]
    for result, scores in zip(results, ([3, 2, 1], [2, 3, 1], [1, 2, 3]), strict=True):
        result.summary.shortcut = RuleCheck(rule="single", cases=100, followed=100, lone_ignored=None)
        for record in result.records:
            record.units, record.scores = [Span("text", i, i + 1) for i in range(3)], scores
            record.planted = Planted(units=[0], own_label="yes")
    tables = dict(part.split("\n", 1) for part in reports(cli, results)[0].split("### ")[1:])
    assert "ρ rank is Spearman's" in tables["Validity"] and "other columns" not in tables["Validity"]
    assert "a reversed" in tables["Controls"] and "oracle" not in tables["Controls"]


@pytest.fixture
def add_measure(monkeypatch, tmp_path):
    """Puts a file among those of cfbench/measures."""

    def add(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setattr(cfbench.measures, "__path__", [*cfbench.measures.__path__, str(tmp_path)])
        measure.measures.cache_clear()

    yield add
    measure.measures.cache_clear()


EXAMPLE = textwrap.dedent(re.search(r"^    from cfbench.*?\n\n(?=\S)", measure.__doc__, re.S | re.M)[0])


def test_the_example_in_the_interfaces_header_is_a_whole_measure_even_for_stored_results(cli, add_measure):
    for method, scores in {"a": [[2, 1], [2, 1], [1, 2], [2, 1], None], "random": [[1, 2]] * 5}.items():
        result = made_up.result(method, [10 if method == "a" else 50] * 5)
        for record, own in zip(result.records, scores, strict=True):
            record.scores = own
        save_result(Path("results"), made_up.recomputed(result))
    add_measure("first_unit", EXAMPLE)
    shown, found = reports(cli, [])
    assert [(row["method"], row["share"], row["examples"]) for row in found["first_unit"]] == [
        ("a", 75, 4),
        ("random", 0, 5),
    ]
    assert "| random | 5 | 0.0 [0.0, 0.0] |" in shown.partition("### Top score on the first unit")[2]
    assert "share_low" in cli("report --format csv --table first_unit").stdout
    for form in ("", "--format html", "--format latex"):
        assert "if the start is favoured" in cli(f"report {form}").stdout


def test_a_measure_may_leave_out_one_of_an_examples_values(cli, add_measure):
    result = made_up.result("a", [10] * 3)
    for record, own in zip(result.records, [None, [2, 1], [1, 2]], strict=True):
        record.scores = own
    save_result(Path("results"), made_up.recomputed(result))
    add_measure("partly", EXAMPLE.replace("return {}", 'return {"failed": 1}'))
    (row,) = reports(cli, [])[1]["first_unit"]
    assert (row["share"], row["failed"], row["examples"]) == (50, 1, 1)


def test_two_measures_may_not_share_a_name(add_measure):
    add_measure("same_name", EXAMPLE.replace('"first_unit"', '"lds"'))
    with pytest.raises(TypeError, match="both named lds"):
        measure.measures()


@pytest.mark.parametrize(("methods", "star", "last_rank"), [("ab", "\\*", "3"), ("abc", "", "1–4")])
def test_a_gain_has_a_star_exactly_where_the_ranks_are_apart(cli, methods, star, last_rank):
    # Seven wins give p = 2 / 2**7. That is below 0.05 when corrected for three pairs, but not for six.
    results = [made_up.result(method, [10] * 7) for method in methods] + [made_up.result("random", [50] * 7)]
    shown, _ = reports(cli, results)
    assert f"| random | {last_rank} |" in shown
    gains = re.findall(r"\| \+40\.0(\S*) ", cli("report --format md --all-pairs").stdout)
    assert gains == [star] * 2 * len(methods)  # in the ranking, and in the table of pairs
    assert ("+40.0*" in next(Path("site/tasks").iterdir()).read_text()) == bool(star)


def test_a_heading_tells_two_sizes_of_a_model_apart():
    names = ["org/SmolLM2-135M-Instruct+twin", "org/Llama-3.1-8B", "google/flan-t5-small", "distilbert-base-uncased"]
    assert list(map(short_name, names)) == ["SmolLM2-135M", "Llama-8B", "flan-t5", "distilbert"]
