import made_up
import pytest

from cfbench.core.text import Span
from cfbench.results.answer import answer, breakdown
from cfbench.results.boards import make_boards
from cfbench.results.findings import find_all
from cfbench.results.schema import Submission, setup_versions

SUBMITTED = Submission(suite="suite", version=1, tuned_on="nothing")


def run(method, flips, strategy="erase", **setup):
    return made_up.result(method, flips, strategy, examples=str(len(flips)), **setup)


def test_a_pair_is_compared_on_the_examples_that_both_have():
    # The small run's examples are the hard ones, so its own mean is worse although it wins on each of them.
    (board,) = make_boards([run("small", [40] * 8), run("random", [50] * 8 + [10] * 4)])
    findings = find_all([board])
    assert [(row["method"], row["examples"]) for row in findings["rankings"]] == [("small", 8), ("random", 12)]
    (row,) = findings["against_random"]
    assert (row["gain"], row["examples"], row["p_value"]) == (10, 8, pytest.approx(2 / 2**8))
    assert "8 to 12 examples" in board.caption and "random needs 50.0%" in answer(board).reasons
    assert {row["gain"] for row in breakdown(board) if row["method"] == "small"} == {10, None}


def test_a_method_counts_once_with_its_larger_sample(capsys):
    (board,) = make_boards([run("a", [10] * 2, source="changed"), run("a", [20] * 4), run("b", [30] * 2)])
    assert [(summary.method, summary.n) for summary in board.summaries] == [("a", 4), ("b", 2)]
    assert "other code" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    "change", [{"gold": "no"}, {"fields": {"text": "other"}}, {"units": [Span("text", 0, 9)]}], ids=str
)
def test_an_id_that_means_another_example_keeps_runs_apart(change):
    small, large = run("a", [10] * 2), run("random", [20] * 4)
    for record in (*small.records, *large.records):
        record.fields = {"text": "same"}
    small.records[1] = small.records[1].model_copy(update=change)
    (row,) = find_all(make_boards([small, large]))["unpaired"]
    assert "1 has another text, label or prediction" in row["difference"]


def test_other_seeds_and_disjoint_samples_stay_apart():
    assert len(make_boards([run("a", [10] * 2, seed=1), run("b", [20] * 4)])) == 2
    small = run("a", [10] * 2)
    for record in small.records:
        record.id += "x"
    assert len(make_boards([small, run("b", [20] * 4)])) == 2


def test_a_suite_keeps_its_id_and_never_joins_another():
    entry, other, mine = run("a", [10] * 4), run("b", [10] * 3), run("mine", [20] * 6)
    entry.summary.submission, other.summary.submission = SUBMITTED, SUBMITTED.model_copy(update={"suite": "other"})
    mine.records[0].fields = {"text": "The suite's results hold no texts."}
    assert [board.id for board in make_boards([entry, mine])] == [make_boards([entry])[0].id]
    assert len(make_boards([entry, other])) == 2


def test_a_function_pairs_only_where_it_gave_the_same_answers():
    small, large = run("a", [10] * 2), run("b", [20] * 4)
    small.summary.setup.predictor["answers"], large.summary.setup.predictor["answers"] = "few", "many"
    assert len(make_boards([small, large])) == 1
    small.records[0].probability = 0.7
    assert len(make_boards([small, large])) == 2


def test_rank_agreement_uses_the_examples_that_all_methods_have():
    results = [run("a", [10, 10, 10], "erase"), run("b", [20, 20], "erase")]
    results += [run("a", [10, 30, 10, 10], "mask"), run("b", [20] * 4, "mask")]
    (row,) = find_all(make_boards(results))["agreement"]
    assert (row["rho"], row["examples"]) == (0, 2)


def test_planned_rounds_widen_the_bands():
    results = [run("a", [10] * 7), run("b", [20] * 7)]
    assert make_boards(results)[0].rankings[0].entries[0].worst_rank == 1
    for result in results:
        result.summary.planned_sizes = [7, 1000]
    assert make_boards(results)[0].rankings[0].entries[0].worst_rank == 2


@pytest.mark.parametrize(("family", "version"), [("encoder-decoder", 2), ("causal", 1)])
def test_results_from_before_unknown_characters_were_read_correctly_are_kept_apart(family, version):
    assert setup_versions("word", "label", {"family": family})["predictor"] == version
