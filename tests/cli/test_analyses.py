"""The controls and extra metrics of `cfbench evaluate`, and what `cfbench report` makes of them."""

import json
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import pytest
import reading

from cfbench.run import pipeline


def report(cli):
    return json.loads(cli("report --format json").stdout)


def test_every_control_and_metric_in_one_run(cli, profile):
    line = f"evaluate --task demo --profile {profile} --method erasure,kernelshap --strategy prompted,att-zero,mask"
    line += " --limit 3 --metric mask_percent --ood --naopc --beams 1 --control all"
    assert "search for the oracle under prompted" in cli(f"{line} --dry-run").stdout
    shown = cli(line).stdout
    assert all(title in shown for title in ("Editors' fitness", "Controls", "Out of distribution", "Classic metrics"))
    for row in reading.read("results", "erasure")[1]:
        searches = row["strategies"]
        assert set(searches["prompted"]["controls"]) == {
            "placebo",
            "reversed",
            "oracle",
            "toward_foil",
            "toward_target",
        }
        assert set(searches["mask"]["controls"]) == {"reversed", "oracle", "alone"}
        assert all([step["nll"] > 0 for step in search["steps"]] == [True] * 5 for search in searches.values())
    found = report(cli)
    # This model has no pad or mask token, so KernelSHAP's pad is the mask's stand-in.
    own = {(row["method"], row["strategy"]) for row in found["rankings"] if row["own_perturbation"]}
    assert own == {("erasure", "att-zero"), ("kernelshap", "mask")}
    assert {row["uninformative"] for row in found["rankings"]} == {True}  # three examples can show nothing
    assert len(found["out_of_distribution"]) == 9 and len(found["classic"]) == 3 * (2 + 5 + 5)
    assert "Nothing is left to compute" in cli(line).stderr
    cli(line.partition(" --ood")[0])
    assert report(cli) == found


def test_a_default_run_can_be_reported_by_drop(cli, profile):
    cli(f"evaluate --task demo --profile {profile} --method gradinp --limit 3 --no-fitness")
    rows = report(cli)["rankings"]
    lacking = {row["strategy"] for row in rows if row["drop"] is None}  # their searches stopped at a flip
    assert lacking and "neutral" not in lacking
    done = cli("report --format json --metric drop")
    ranked = {(row["strategy"], row["ranked_by"]) for row in json.loads(done.stdout)["rankings"]}
    assert ranked == {(row["strategy"], "drop") for row in rows if row["strategy"] not in lacking}
    assert all(strategy in done.stderr.partition("Leaving out")[2] for strategy in lacking)


def test_fitness_is_in_every_report_and_seeds_are_pooled(cli, profile):
    line = f"evaluate --task demo --profile {profile} --method gradnorm2,random --strategy prompted"
    line += " --metric mask_percent"
    cli(f"{line} --seeds 1,2")
    found = report(cli)
    assert [(row["examples"], row["ood_meaningful"]) for row in found["fitness"]] == [(6, True)] * 2
    assert [row["seeds"] for row in found["seeds"]] == [2, 2] and found["unpaired"] == []
    assert "Not checked against the placebo" in cli(f"{line} --no-fitness").stdout


def test_two_profiles_give_the_difference_between_their_predictors(cli, profile, saved):
    Path("other.yaml").write_text(f"include: {profile}\npredictor: {{model: {saved('gpt2')}}}\n")
    cli(f"evaluate --task demo --profile {profile},other.yaml --method gradinp,random --strategy erase,prompted")
    (row,) = report(cli)["agreement_difference"]
    assert (Path(row["predictor"]).name, Path(row["minus_predictor"]).name) == ("gpt2-model", "llama-model")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--ood", "cfbench detect"),
        ("--control placebo", "none of these strategies steers"),
        ("--control oracel", "Did you mean 'oracle'?"),
        ("--seeds 1,x", "whole numbers"),
        ("--seeds 1,2 --seed 3", "not both"),
    ],
)
def test_an_analysis_that_cant_run_is_refused(cli, saved, line, words):
    line = f"evaluate --task demo --method random --strategy erase {line} --model"
    assert words in cli(line, saved("bert"), status=2).stderr


def test_the_oracle_reports_progress_within_a_batch_of_examples(cli, profile, monkeypatch):
    shares, options = defaultdict(list), "--limit 3 --metric drop --control oracle"
    monkeypatch.setattr(pipeline, "progress", lambda description: nullcontext(shares[description].append))
    cli(f"evaluate --task demo --profile {profile} --method random --strategy erase --top-k 1,2,3 {options}")
    own = shares["Searching for the oracle under erase"]
    assert max(own) < 0.5 and sum(own) == pytest.approx(1, abs=0.15)
