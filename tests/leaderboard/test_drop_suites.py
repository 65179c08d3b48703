"""Suites that rank by drop, with compact results, slow methods and twins."""

import gzip
import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import made_up
import numpy as np
import pytest
import tiny
import yaml
from own_suite import BOARD, SUITE, write_suite

from cfbench.config.profile import NEUTRAL
from cfbench.core.errors import UserError
from cfbench.data.examples import load_split
from cfbench.leaderboard.contents import group_of, standing_of
from cfbench.leaderboard.reviewing import Outcome, compared, require_alike, verdict
from cfbench.leaderboard.rules import mark_of
from cfbench.leaderboard.running import Job, bare_plan, pinned_examples
from cfbench.leaderboard.site import overall_table
from cfbench.leaderboard.suites import SuiteRun, load_suite
from cfbench.predictors import twins
from cfbench.results.boards import make_boards
from cfbench.results.files import read_result, read_results
from cfbench.run.recording import write_results
from cfbench.run.runner import started
from cfbench.run.search import Selection


def test_a_slow_method_has_fewer_examples_and_shares_the_ranking(cli, profile):
    run = {"task": "demo", "profile": profile, "methods": ["random", "gradnorm2"], "slow_methods": ["erasure"]}
    write_suite(run | {"top_k": [1, 2]}, slow_limit=3)
    cli(f"evaluate {SUITE}")
    cli(f"submit {SUITE} --tuned-on nothing --pin")
    pins = json.loads(Path("own.pins.json").read_text())
    assert set(pins["demo/tiny, first 3"]["ids"]) < set(pins["demo/tiny"]["ids"])
    assert "Nothing is missing" in cli(f"evaluate {SUITE} --output other").stderr
    said = cli(f"validate {BOARD} {SUITE} --rerun 5").stdout
    assert "erasure repeats on 3 examples" in said and "gradnorm2 repeats on 5 examples" in said
    cli(f"leaderboard {BOARD}")
    rows = json.loads(Path("site/results.json").read_text())["rankings"]
    assert {row["method"]: row["examples"] for row in rows} == {"random": 6, "gradnorm2": 6, "erasure": 3}
    assert len({row["setup"] for row in rows}) == 1 and {row["ranked_by"] for row in rows} == {"drop"}

    options = f"--task demo --profile {profile} --unit word --top-k 1,2 --strategy erase --output short"
    cli(f"evaluate {options} --metric drop --limit 4 --method position")
    assert "lacks the example" in cli(f"submit short {SUITE} --tuned-on nothing", status=2).stderr


def test_a_method_with_too_few_runs_is_told_why_it_has_no_overall_rank():
    write_suite({"task": "demo", "profile": "quick", "methods": ["random"]}, min_runs=2)
    suite, flips = load_suite("own.yaml"), {"a": [20] * 12, "b": [30] * 12, "random": [50] * 12}
    first = [made_up.result(method, own, name="one") for method, own in (flips | {"once": [10] * 12}).items()]
    second = [made_up.result(method, own, name="two", weights="2") for method, own in flips.items()]
    group = group_of(make_boards(first + second), suite)
    assert next(standing_of("a", group)) == "a has rank 1 of 3 on the board, on 2 of its 2 runs."
    place, comparison, _ = standing_of("once", group)
    assert place == "once is on the board on 1 of its 2 runs. An overall rank needs at least 2."
    assert comparison.endswith("it is significantly better than the leader, a.")
    assert overall_table(group, {}).notes[0].startswith("once: An overall rank needs results on at least 2 ")

    alone = group_of(make_boards(first), suite)  # one run's results, without the rest of the suite
    assert (alone.standings[0].method, alone.ranked_count, alone.unranked_note) == ("once", 4, "")


@pytest.mark.parametrize("task", ["demo", "demo_choice", "demo_qa"])
def test_a_compact_result_holds_the_same_records_to_four_digits(cli, profile, saved, task):
    if task != "demo":
        profiles = {"tiny": {"predictor": {"model": saved("llama"), "prompt": "plain"}}}
        Path("mine.yaml").write_text(yaml.safe_dump({"include": f"{task}.yaml", "task": "mine", "profiles": profiles}))
        task = "mine"
    write_suite({"task": task, "profile": profile, "methods": ["gradinp"]}, limit=3)
    cli(f"evaluate {SUITE} --include-path .")
    cli(f"submit {SUITE} --tuned-on nothing --pin")
    (whole,), (compact,) = read_results([Path("results")]), read_results([BOARD])
    assert compact.summary.compact and not whole.summary.compact
    for own, stored in zip(whole.records, compact.records, strict=True):
        assert (stored.id, stored.units, stored.textless) == (own.id, own.units, own.textless)
        assert stored.scores == pytest.approx(own.scores, rel=5e-4) and stored.choice == own.choice
        assert stored.strategies["erase"].flipped_at == own.strategies["erase"].flipped_at
        for step, read in zip(own.steps(), stored.steps(), strict=True):
            assert (read.percent, read.selected, read.answer_lost) == (step.percent, step.selected, step.answer_lost)
            assert read.margin == pytest.approx(step.margin, rel=5e-4) and read.fields is None
    samples = next(BOARD.rglob("*.gz"))
    cli(f"validate {BOARD} {SUITE}")
    if task == "demo":
        cli(f"evaluate {SUITE} --attributions copy={samples} --output copied")
        assert read_results([Path("copied")])[0].drops("erase") == pytest.approx(whole.drops("erase"), abs=1e-5)


def test_a_pinned_twin_stays_the_same_where_other_words_would_be_chosen(cli, profile, monkeypatch):
    write_suite({"task": "demo+twin", "profile": profile, "methods": ["random"]}, limit=2)
    cli(f"evaluate {SUITE}")
    cli(f"submit {SUITE} --tuned-on nothing --pin")
    monkeypatch.setattr(twins, "MUTED_SHARE", 0.2)
    assert "random repeats on 2 examples" in cli(f"validate {BOARD} {SUITE} --rerun 2").stdout
    pins = json.loads(Path("own.pins.json").read_text())
    del pins["demo+twin/tiny"]["twin"]
    Path("own.pins.json").write_text(json.dumps(pins))
    assert "other weights than are here" in cli(f"validate {BOARD} {SUITE} --rerun 2").stderr


def test_a_suite_samples_only_its_pinned_rows(cli, profile):
    ids = sorted(example.id for example in load_split(tiny.DEMO, "test").examples)[:3]
    write_suite({"task": "demo", "profile": profile, "methods": ["random"]}, limit=3)
    Path("demo.test.json").write_text(json.dumps({"ids": [*ids, "0" * 16]}))
    assert "uses 4 pinned rows of 'demo'" in cli(f"evaluate {SUITE}", status=2).stderr
    Path("demo.test.json").write_text(json.dumps({"ids": ids}))
    cli(f"evaluate {SUITE}")
    assert list(read_results([Path("results")])[0].ids) == ids


FITTED = """
import numpy as np
from cfbench import method

@method("fitted")
def fitted(item):
    effects = -item.margin(item.scores(~np.eye(len(item.units), dtype=bool), "erase"))
    return effects * (1 if item.id in {ids} else -1)
"""


def test_review_flags_a_method_that_is_fitted_to_the_suites_examples(cli, profile):
    write_suite({"task": "demo", "profile": profile, "methods": ["gradnorm2", "random"], "top_k": [1]}, limit=24)
    cli(f"evaluate {SUITE}")
    cli(f"submit {SUITE} --tuned-on nothing --board base/{BOARD} --pin")
    shutil.copytree("base", "change")
    Path("change/methods").mkdir()
    Path("change/methods/new.py").write_text(FITTED.format(ids=read_results([Path("base")])[0].ids))
    random.seed(0)
    lines = [line for line in cli(f"review change --base base {SUITE}").stdout.splitlines() if "new examples" in line]
    assert ["new twin" in line for line in lines] == [False, True]
    assert all(line.startswith("**Flagged:** The lead of fitted over gradnorm2 is +") for line in lines), lines


def test_review_refuses_scores_that_were_chosen_with_the_suites_own_edits(cli, profile):
    only_run = {"task": "demo", "profile": profile, "methods": ["random"], "top_k": [1]}
    write_suite(only_run, limit=60, strategies=[NEUTRAL])
    cli(f"evaluate {SUITE}")
    cli(f"submit {SUITE} --tuned-on nothing --board base/{BOARD} --pin")
    suite = load_suite("own.yaml")
    plan = bare_plan(suite, suite.runs[0])
    rows = [json.loads(line) for line in cli(f"export {SUITE} --task demo").stdout.splitlines()]

    def review(name, seed, status):
        """Enter each word's drop under the edit that this seed draws."""
        with started([replace(plan, settings=replace(plan.settings, seed=seed))]) as (run,):
            drops = {}
            for one in run.predictions(pinned_examples(suite.pins["demo/tiny"], plan)):
                edits = [Selection(one, (unit,), NEUTRAL) for unit in range(len(one.encoded.units))]
                drops[one.example.id] = [-outcome.margin for outcome in run.outcomes(edits)]
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps(row | {"scores": drops[row["id"]]}) for row in rows))
        shutil.copytree("base", name)
        cli(f"evaluate {SUITE} --task demo --attributions {name}.jsonl")
        cli(f"submit {SUITE} --method {name} --tuned-on nothing --board {name}/{BOARD}")
        random.seed(0)
        return cli(f"review {name} --base base {SUITE}", status=status)

    assert "Its score does not carry over" in review("knowing", 0, status=2).stderr
    assert "under new ones (seed" in review("guessing", 1, status=0).stdout


def test_a_small_or_uncertain_fall_is_not_flagged():
    noise = np.tile([-1.0, 1.0], 5000)
    assert compared(noise + 0.2, noise).has_fallen
    assert not compared(noise + 0.09, noise).has_fallen  # significant, with t = 6.4
    assert not compared(noise[:50] + 0.2, noise[:50]).has_fallen  # t = 1
    assert not compared(np.zeros(9), np.zeros(9)).has_fallen
    falls = [compared(noise[:50] + 0.5, noise[:50], choices).has_fallen for choices in (1, 2)]  # t = 2.47, p = 0.0075
    assert falls == [True, False]


@pytest.mark.parametrize(
    ("run", "on_board", "afresh", "tokens", "flag"),
    [
        ("task", -0.5, -0.9, 10, "score"),
        ("task+twin", -0.5, -0.9, 10, None),  # as an honest method falls from a model to its twin
        ("task+twin", 0.2, -0.2, 10, "score"),
        ("task", 0.2, 0.2, 21, "cost"),
    ],
)
def test_what_a_review_flags(run, on_board, afresh, tokens, flag):
    entry, again = made_up.result("mine", [10]), made_up.result("mine", [10])
    entry.summary.config = {"profile": {"profile": "quick"}}
    entry.summary.cost.forward_tokens, again.summary.cost.forward_tokens = 10, tokens
    job = Job(SuiteRun(task=run, profile="quick"), [], ["mine"], ["leader"])
    said = verdict(job, entry, again, Outcome(on_board, afresh, 1e-6))
    assert f"Its {flag} does not carry over" in said if flag else "Flagged" not in said


def test_a_file_of_scores_enters_without_the_twins_and_cannot_make_up_its_margins(cli, profile):
    runs = [{"task": task, "profile": profile, "methods": ["random"]} for task in ("demo", "demo+twin")]
    write_suite(*runs, limit=4)
    cli(f"evaluate {SUITE}")
    cli(f"submit {SUITE} --tuned-on nothing --board base/{BOARD} --pin")
    shutil.copytree("base", "change")
    assert "as in --task demo/tiny" in cli(f"export {SUITE}", status=2).stderr
    rows = [json.loads(line) for line in cli(f"export {SUITE} --task demo").stdout.splitlines()]
    assert not any("scores" in row for row in rows)
    Path("mine.jsonl").write_text("\n".join(json.dumps(row | {"scores": [*range(len(row["units"]))]}) for row in rows))
    cli(f"evaluate {SUITE} --task demo --attributions mine.jsonl")
    cli(f"submit {SUITE} --method mine --tuned-on nothing --board change/{BOARD}")
    assert "margins do follow from its submitted scores" in cli(f"review change --base base {SUITE}").stdout
    path = next(Path("change").rglob("mine.json"))
    honest_mark = mark_of(read_result(path))

    def shift(before, after):
        """Move the margins away from zero, so that no flip changes."""
        result = read_result(next(Path("results").rglob("mine.json")))
        for record in result.records:
            record.margin += before
            for step in record.steps():
                step.margin *= 1 + after
        write_results([made_up.recomputed(result)], Path(f"shifted{before}"))
        cli(f"submit shifted{before} {SUITE} --method mine --tuned-on nothing --board change/{BOARD} --replace")

    shift(0.04, 0)
    assert "other margins for 4 of 4 unedited texts" in cli(f"validate change/{BOARD} {SUITE}", status=2).stderr
    assert mark_of(read_result(path)) != honest_mark
    shift(0, 1)
    for other in Path("change").rglob("random.*"):  # so that no other result shares an edit
        other.unlink()
    assert "mine on demo doesn't repeat" in cli(f"validate change/{BOARD} {SUITE} --rerun 4", status=2).stderr


def test_slightly_better_margins_do_not_repeat_and_a_damaged_row_is_named(cli, profile):
    write_suite({"task": "demo", "profile": profile, "methods": ["random"]})
    cli(f"evaluate {SUITE}")
    (path,) = Path("results").rglob("random.json")
    result = read_result(path)
    cli(f"submit {SUITE} --tuned-on nothing --pin")
    samples = next(BOARD.rglob("*.gz"))
    rows = [json.loads(line) for line in gzip.decompress(samples.read_bytes()).splitlines()]

    (claimed,) = read_results([BOARD])
    require_alike(claimed, result.records)
    for step in (step for record in claimed.records for step in record.steps()):
        step.margin -= 0.01
    with pytest.raises(UserError, match="doesn't repeat on 6 of 6 examples under erase"):
        require_alike(claimed, result.records)

    rows[1]["strategies"]["erase"]["steps"]["margin"].pop()
    samples.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    assert "row 2: 'strategies.erase.steps': the columns" in cli(f"validate {BOARD}", status=2).stderr
