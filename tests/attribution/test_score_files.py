import json
from pathlib import Path

import pytest

from cfbench.attribution.score_files import ScoredRow, spread
from cfbench.results.reading import read_results
from cfbench.text import Unit

TEXT = "so unfunny !"
UNITS = [Unit("text", start, end, TEXT[start:end]) for start, end in [(0, 2), (3, 5), (5, 10), (11, 12)]]


@pytest.mark.parametrize(
    ("spans", "scores", "expected"),
    [
        ([[0, 2], [3, 10]], [1, -4], [1, -4, -4, 0]),  # words, without the mark
        ([[0, 0], [0, 2], [2, 5], [5, 8], [8, 10], [10, 12]], [9, 1, 2, 3, 4, 5], [1, 2, 7, 5]),  # BOS, leading spaces
        ([[0, 2], [3, 4], [4, 7], [7, 12]], [1, 2, 4, 5], [1, 2 + 4 / 2, 4 * 2 / 3 + 5 * 3 / 5, 5]),  # cut elsewhere
    ],
)
def test_any_tokenisation_is_laid_over_the_units(spans, scores, expected):
    assert spread(ScoredRow(id="a", units=spans, scores=scores), {"text": TEXT}, UNITS) == pytest.approx(expected)


@pytest.fixture
def run(cli, profile):
    return lambda command, status=0: cli(f"{command} --task demo --profile {profile}", status=status)


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def write(rows, name="mine.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def test_exported_scores_give_the_built_in_result(run, cli):
    run("export --method gim --output gim.jsonl")
    assert "may hold your scores" in run("export --output gim.jsonl", status=2).stderr
    shown = run("evaluate --method gim --attributions gim.jsonl --strategy prompted,erase").stdout
    assert "gim-file was computed elsewhere" in shown
    results = {result.summary.method: result for result in read_results([Path("results")])}
    assert results["gim-file"].records == results["gim"].records
    assert results["gim-file"].summary.results == results["gim"].summary.results
    cli("report results --output paper")
    assert "6 rows" in cli("validate gim.jsonl").stdout


def test_a_tool_needs_only_the_export_and_may_report_a_failure(run):
    rows = rows_of(run("export").stdout)
    assert all(row.keys() == {"id", "fields", "prompt", "target", "foil", "units"} for row in rows)
    answers = [{"id": row["id"], "units": [[0, len(row["fields"]["text"])]], "scores": [1]} for row in rows]
    write([answers[0] | {"scores": None, "error": "ran out of memory"}, *answers[:0:-1]])
    assert "ran out of memory" in run("evaluate --attributions whole=mine.jsonl --strategy erase").stderr
    (result,) = read_results([Path("results")])
    assert (result.summary.method, result.summary.failures, result.summary.cost) == ("whole", 1, None)


def test_a_faulty_row_is_refused_by_its_line(run):
    rows = rows_of(run("export --method random").stdout)
    row = rows[2]
    shifted = [unit | {"start": unit["start"] + 9, "end": unit["end"] + 9} for unit in row["units"]]
    faults = {
        "score 1 is not a finite": {"scores": [0, float("nan"), *row["scores"][2:]]},
        "'scores.0': Input should be a finite": {"scores": ["inf", *row["scores"][1:]]},
        "scores for": {"scores": row["scores"][1:]},
        "has no scores": {"scores": None},
        "in a text of": {"units": shifted, "fields": None},
        "no span touches": {"units": row["units"][1:], "scores": row["scores"][1:]},
        "says 'zebra'": {"units": [row["units"][0] | {"text": "zebra"}, *row["units"][1:]]},
        "must name its 'field'": {"units": [unit | {"field": "review"} for unit in row["units"]]},
        "explains the target": {"target": row["foil"]},
        "not the example's texts": {"fields": {"text": row["fields"]["text"].upper()}},
        "has this id too": {"id": rows[0]["id"]},
    }
    for words, fault in faults.items():
        write([*rows[:2], row | fault, *rows[3:]])
        said = run("evaluate --attributions mine.jsonl --strategy erase", status=2).stderr
        assert words in said and "mine.jsonl, line 3 (id " in said
    write(rows[:2] + rows[3:])
    said = run("evaluate --attributions mine.jsonl --strategy erase", status=2).stderr
    assert f"lacks 1 of this run's 6 examples, first the row with the id {row['id']}" in said
    assert "no method's name" in run("evaluate --attributions random=mine.jsonl", status=2).stderr
    assert not list(Path("results").rglob("*.json"))
