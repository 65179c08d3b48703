"""A suite's ceiling, its limits on an entry's cost, and scoring it again after the edits have changed."""

import json
import random
import shutil
from pathlib import Path

import made_up
import numpy as np
import pytest
import yaml
from logs import saved_model
from made_up import with_cost
from own_suite import BOARD, SUITE, write_suite

from cfbench.editors import replacements
from cfbench.leaderboard import rescoring
from cfbench.leaderboard.contents import by_budget, make_groups, overall_rows
from cfbench.leaderboard.suites import load_suite
from cfbench.results import schema
from cfbench.results.files import read_results
from cfbench.results.findings import find_all
from cfbench.results.schema import ORACLE
from cfbench.run import runner

COSTLY = """
import numpy as np
from cfbench import method

@method("costly", version=1)
def costly(item, rows: int = 12):
    scores = item.scores(item.rng.random((rows, len(item.units))) < 0.5, "mask")
    return np.arange(len(item.units)) * scores.mean()
"""


def by_method(folder):
    return {result.summary.method: result for result in read_results([Path(folder)])}


def pin_a_log(cli):
    predictor = {"model": saved_model(), "prompt": "chat"}
    Path("chat.yaml").write_text(yaml.safe_dump({"profile": "chat", "predictor": predictor, "strategies": ["erase"]}))
    run = {"task": "demo_log", "profile": "chat.yaml", "top_k": [1, 2], "methods": ["random", "overlap", "gradnorm2"]}
    write_suite(run, limit=2, unit="sentence", strategies=["neutral"], oracle=True)
    cli(f"evaluate {SUITE}")
    cli(f"submit {SUITE} --tuned-on nothing --pin")


def test_an_entry_on_statements_is_checked_against_the_pins_repeated_and_reviewed(cli):
    pin_a_log(cli)
    assert "gradnorm2 repeats on 2 examples" in cli(f"validate {BOARD} {SUITE} --rerun 2").stdout
    shutil.copytree(BOARD, "base" / BOARD)
    shutil.copytree("base", "change")
    Path("change/methods").mkdir()
    Path("change/methods/new.py").write_text(COSTLY)
    said = cli(f"evaluate {SUITE} --include-path change/methods --method costly:rows=2").stderr
    assert said.index("answers against the suite's") < said.index("Predictor:")
    cli(f"submit {SUITE} --method costly:rows=2 --tuned-on nothing --board change/{BOARD}")
    random.seed(0)
    said = cli(f"review change --base base {SUITE}").stdout
    assert "repeats its submitted result" in said and "under new ones" in said and "with 2 new examples" in said


def test_seconds_are_shown_for_own_results_but_not_for_entries(cli):
    pin_a_log(cli)
    for folder, has_seconds in (("results", True), (BOARD, False)):
        cli(f"leaderboard {folder}")
        tables = Path("site/README.md").read_text()
        assert "| tokens forward |" in tables and ("| seconds |" in tables) == has_seconds


def test_the_baselines_result_holds_the_oracle_which_no_method_passes_at_the_first_level(cli):
    pin_a_log(cli)
    results = by_method(BOARD)
    assert [name for name, one in results.items() if one.has_control("neutral", ORACLE)] == ["random"]
    for result in results.values():
        for own, baseline in zip(result.records, results["random"].records, strict=True):
            best, second = baseline.trajectory("neutral", ORACLE).steps
            assert best.margin <= own.trajectory("neutral").steps[0].margin and set(best.selected) < set(
                second.selected
            )
    cli(f"leaderboard {BOARD}")
    assert '>oracle</a> <span class="faint">ceiling' in Path("site/index.html").read_text()


def test_the_ceiling_and_the_shares_of_it_by_hand():
    results = [with_cost("random", [1, 1, 1, 1], 0), with_cost("half", [2, 4, 3, 3], 2)]
    made_up.add_oracle(results[0], [4, 6, 5, 5])
    (group,) = make_groups(results)
    shares = [(row["method"], row["drop"], row["share"]) for row in find_all(group.boards)["ceiling"]]
    assert shares == [(ORACLE, 5, 100), ("half", 3, 50)]
    oracle, half, _ = overall_rows(group, {})
    spread = np.std([1, 1, 1, 1, 2, 4, 3, 3])
    assert (oracle["gain"].text, half["gain"].text) == (f"+{4 / spread:.2f}", f"+{2 / spread:.2f}")
    assert (oracle["rank"].text, half["passes"].text) == ("", "2.0")


def test_the_best_method_for_each_budget():
    noise = np.random.default_rng(0).normal(0, 0.1, (6, 30))
    entries = [("random", 0, 0), ("cheap", 1, 2), ("lrp", 4, 10), ("slow", 3, 50), ("slower", 3, 90)]
    results = [
        with_cost(name, drop + own + 0.01 * (name == "slow") - own.mean(), passes, "It uses LRP." * (name == "lrp"))
        for (name, drop, passes), own in zip(entries, noise, strict=False)
    ]
    results.append(with_cost("blind", 2 + noise[5], 1, blind=True))
    (table,) = by_budget(*make_groups(results))
    assert [(row[1].text, row[-1].text) for row in table.rows] == [
        ("cheap", "0"),
        ("lrp", "0"),
        ("lrp", "0"),
        ("slow", "1"),
    ]

    results[1].summary.input_tokens = None  # as an earlier release stored it
    (group,) = make_groups(results)
    assert not list(by_budget(group)) and overall_rows(group, {})[0]["tokens"].text == "33"  # 1,000 for 30 examples


def test_a_slow_entry_may_take_the_small_sample_within_the_limit(cli, profile):
    run = {"task": "demo", "profile": profile, "methods": ["random", "gradnorm2"], "slow_methods": ["position"]}
    write_suite(run | {"top_k": [1]}, limit=8, slow_limit=2, most_passes=11)
    cli(f"evaluate {SUITE} --output base/results")
    cli(f"submit base/results {SUITE} --tuned-on nothing --board base/{BOARD} --pin")
    assert by_method("base/results")["gradnorm2"].summary.passes == 2
    shutil.copytree("base", "change")
    Path("change/methods").mkdir()
    Path("change/methods/new.py").write_text(COSTLY)

    def enter(label, options="", status=0):
        cli(f"evaluate {SUITE} --include-path change/methods --method {label} {options}")
        said = cli(f"submit {SUITE} --method {label} --tuned-on nothing --board change/{BOARD}", status=status)
        return " ".join(said.stderr.split())

    assert "allows 11 on 8 examples. Run its small sample, with --limit 2" in enter("costly", status=2)
    assert "allows 44 on 2 examples. Enter it with cheaper options" in enter("costly:rows=45", "--limit 2", 2)
    assert "methods that cost more than 10 passes" in enter("costly:rows=10", "--limit 2", 2)
    assert "sets 'limit' itself" in cli(f"evaluate {SUITE} --method gradinp --limit 3", status=2).stderr
    enter("costly", "--limit 2")
    assert "is on the board already" in enter("gradnorm2", "--limit 2")
    cli(f"leaderboard change/{BOARD}")
    assert "--method costly --limit 2" in Path("site/methods/costly.html").read_text()
    random.seed(0)
    said = cli(f"review change --base base {SUITE}").stdout
    assert "costly repeats its submitted result" in said and "with 2 new examples" in said


def test_rescoring_gives_what_a_new_run_gives_and_needs_no_methods_code(cli, profile, monkeypatch):
    Path("code").mkdir()
    Path("code/new.py").write_text(COSTLY)
    run = {"task": "demo", "profile": profile, "methods": ["random", "gradnorm2"], "slow_methods": ["costly"]}
    write_suite(run | {"top_k": [1, 2]}, limit=4, slow_limit=2, strategies=["neutral", "erase"])
    cli(f"evaluate {SUITE} --include-path code")
    cli(f"submit {SUITE} --tuned-on something --pin")
    before = by_method(BOARD)
    assert "has no outdated result" in cli(f"rescore {SUITE}").stderr

    monkeypatch.setitem(schema.STRATEGY_VERSIONS, "neutral", 99)
    monkeypatch.setattr(runner, "shuffled", lambda words, seed, id_: replacements.shuffled(words, seed + 1, id_))
    assert "has 3 results under the new edits" in cli(f"rescore {SUITE}").stderr
    assert not any(pin.outdated for pin in load_suite("own.yaml").pins.values())
    cli(f"validate {BOARD} {SUITE}")
    shutil.move("own.pins.json", "kept.json")
    shutil.move(BOARD, "rescored")
    cli(f"evaluate {SUITE} --include-path code --output fresh")
    fresh = by_method("fresh")
    for method, after in by_method("rescored").items():
        old = before[method]
        assert after.drops("neutral") == pytest.approx(fresh[method].drops("neutral"), abs=2e-3)
        assert after.drops("neutral") != pytest.approx(old.drops("neutral"), abs=2e-3)
        assert (after.drops("erase") == old.drops("erase")).all()
        assert (after.summary.cost, after.summary.submission) == (old.summary.cost, old.summary.submission)

    shutil.move("kept.json", "own.pins.json")
    monkeypatch.setitem(schema.STRATEGY_VERSIONS, "neutral", 100)
    monkeypatch.setattr(rescoring, "DROP_TOLERANCE", 0)
    assert "now gets another prediction" in " ".join(cli(f"rescore {SUITE} --board rescored", status=2).stderr.split())
    monkeypatch.setitem(schema.UNIT_VERSIONS, "word", 2)
    assert "attributions no longer hold" in " ".join(cli(f"rescore {SUITE} --board rescored").stderr.split())
    assert json.loads(Path("own.pins.json").read_text())["demo/tiny"]["setup"]["versions"]["unit"] == 1
