"""Runs with their own levels, several edits at a level, and samples that grow until the ranks are clear."""

import json
from pathlib import Path

import pytest
from reading import read, samples

from cfbench.core.selection import Levels
from cfbench.results.schema import Step, Trajectory

# On the text's first unit alone, `first` moves the margin as far as is possible, and `last` not at all.
FUNCTION = """
def predict(texts):
    return [[0.9, 0.1] if text.startswith("start") else [0.2, 0.8] for text in texts]
"""
METHODS = """
from cfbench import method

@method("first")
def first(item):
    return [-i for i in range(len(item.units))]

@method("first-too")
def first_too(item):
    return [-2 * i for i in range(len(item.units))]

@method("last")
def last(item):
    return list(range(len(item.units)))
"""


@pytest.fixture
def command():
    Path("model.py").write_text(FUNCTION)
    Path("mine").mkdir()
    Path("mine/methods.py").write_text(METHODS)
    Path("data.csv").write_text(
        "text\n" + "".join(f"start of text {i} with ten words in it here\n" for i in range(100))
    )
    return "evaluate --data data.csv --model model.py:predict --labels a,b --include-path mine --strategy erase"


def test_levels_are_percents_or_counts():
    assert Levels((2, 5, 50)).sizes(30) == [1, 2, 15]
    assert Levels((1, 2, 50), are_counts=True).sizes(30) == [1, 2, 30]
    assert Levels((2,), are_counts=True).select([4, 0, 1, 2, 3], 2) == (0, 4)


@pytest.mark.parametrize(("margins", "flipped_at"), [([1, -2], 10), ([2, -1], None), ([None, -1], 10), ([None], None)])
def test_several_edits_flip_by_their_mean_margin(margins, flipped_at):
    trajectory = Trajectory()
    trajectory.add(*(Step(percent=10, selected=[], margin=margin) for margin in margins))
    assert (trajectory.flipped_at, len(trajectory.steps)) == (flipped_at, len(margins))


@pytest.mark.parametrize(("option", "sizes"), [("--top-k 3,1", {1: 1, 3: 3}), ("--levels 5,25", {5: 1, 25: 3})])
def test_a_run_with_its_own_levels(cli, command, option, sizes):
    cli(f"{command} --method first,last --limit 4 --metric drop {option}")
    summary, rows = read("results", "first")
    assert {step["percent"]: len(step["selected"]) for step in rows[0]["strategies"]["erase"]["steps"]} == sizes
    assert summary["results"]["erase"]["drop"] == pytest.approx(3.5835, abs=1e-4)  # log 9 + log 4
    assert read("results", "last")[0]["results"]["erase"]["drop"] == 0
    cli("validate results")
    cli(f"{command} --method first,last --limit 4 --control reversed {option}")
    assert read("results", "first")[0]["metric"] == "drop"  # a later run doesn't change what they are ranked by
    cli(f"{command} --method first --limit 4")
    assert len(list(Path("results").rglob("first.json"))) == 2  # other levels are another set-up


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--levels 5,10 --top-k 1,2", "not both"),
        ("--levels 0,10", "from 1 to 100"),
        ("--levels 10,101", "from 1 to 100"),
        ("--top-k 0,1", "from 1 up"),
        ("--top-k one", "whole numbers"),
        ("--top-k 1 --metric mask_percent", "--metric drop"),
        ("--until-settled --budget 5m", "both choose the sample size"),
    ],
)
def test_wrong_levels_and_rounds_are_refused(cli, command, options, message):
    assert message in " ".join(cli(f"{command} --method first,last {options}", status=2).stderr.split())


def test_a_method_stops_once_its_rank_is_clear_and_tied_ones_go_on(cli, command):
    cli(f"{command} --method first,first-too,last --limit 100 --metric drop --top-k 1 --until-settled")
    summaries = {method: read("results", method)[0] for method in ("first", "first-too", "last", "random")}
    assert {method: summary["n"] for method, summary in summaries.items() if method != "random"} == {
        "first": 100,
        "first-too": 100,
        "last": summaries["random"]["n"],
    }
    assert all(summary["planned_sizes"] == [25, 50, 100] for summary in summaries.values())

    cli(f"{command} --method first,first-too --limit 100 --metric drop --top-k 1 --until-settled --output three")
    assert [read("three", method)[0]["n"] for method in ("first", "first-too", "random")] == [100, 100, 25]
    rankings = json.loads(cli("report three --format json").stdout)["rankings"]
    assert [(row["rank"], row["worst_rank"]) for row in rankings] == [(1, 2), (1, 2), (3, 3)]
    assert "random" in next(Path("three").rglob("report.html")).read_text("utf-8")


def test_the_lexicon_gets_held_out_rows_of_a_users_table(cli, command):
    rows = "".join(f"{word} of text {i},{label}\n" for i in range(30) for word, label in (("start", "a"), ("end", "b")))
    Path("data.csv").write_text(f"text,label\n{rows}")
    cli(f"{command} --method lexicon --limit 4")
    assert all(row["scores"][0] == max(row["scores"]) > 0 for row in read("results", "lexicon")[1])


def test_neutral_makes_several_edits_that_all_methods_share(cli, profile):
    command = f"evaluate --task demo --profile {profile} --limit 3 --unit word --metric drop --top-k 1,200"
    cli(f"{command} --strategy neutral:edits=2 --method gradnorm2,random")
    (summary, rows), (_, random_rows) = read("results", "gradnorm2"), read("results", "random")
    for row, random_row in zip(rows, random_rows, strict=True):
        steps, random_steps = (one["strategies"]["neutral:edits=2"]["steps"] for one in (row, random_row))
        assert [step["percent"] for step in steps] == [1, 1, 200, 200]
        assert steps[2:] == random_steps[2:] and steps[2]["fields"] != steps[3]["fields"] != row["fields"]
    drops = [row["margin"] - step["margin"] for row in rows for step in row["strategies"]["neutral:edits=2"]["steps"]]
    assert summary["results"]["neutral:edits=2"]["drop"] == pytest.approx(sum(drops) / len(drops))
    assert summary["step_seconds"].keys() == {"neutral:edits=2"}

    again = cli(f"{command} --strategy neutral:edits=2 --method gradnorm2,random --output again")
    assert "Nothing is left to compute" in again.stderr and samples("again") == samples("results")
    assert read("again", "random")[0]["step_seconds"] == {}  # the cache had the edits, so nothing was timed
    assert "none of these strategies steers" in " ".join(
        cli(f"{command} --strategy neutral --method random --control placebo", status=2).stderr.split()
    )
