import re
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import pandas
import pytest
import tiny
import transformers

from cfbench.run import estimates, timing


def stages(said):
    return dict(re.findall(r"^  (\S.*?)  +(\S.*?)  ", said.stdout, re.MULTILINE))


def test_a_dry_run_lists_the_work_and_does_none(cli, profile, monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    said = cli(f"evaluate --task demo --method {tiny.PAPER_METHODS} --profile {profile} --all-levels --dry-run")
    assert stages(said).items() >= {("train causal", "2 steps"), ("attribute with ig", "6 examples")}
    assert "search with att-zero" in stages(said) and "Nothing to download" in said.stdout
    assert not Path("results").exists() and not list(Path("cache").rglob("*.safetensors"))


def test_a_dry_run_counts_only_what_the_cache_lacks(cli, profile):
    command = f"evaluate --task demo --profile {profile} --all-levels --metric mask_percent"
    cli(f"{command} --method random --strategy erase --limit 4")
    assert "Nothing is left" in cli(f"{command} --method random --strategy erase --limit 4 --dry-run").stdout
    found = stages(cli(f"{command} --method random --strategy erase,mask --limit 6 --dry-run"))
    assert found["predict"] == found["attribute with random"] == "2 examples"
    assert (found["search with erase"], found["search with mask"]) == ("about 10 steps", "about 30 steps")


def test_a_model_that_two_runs_share_is_trained_in_the_first_estimate_alone(cli, profile):
    said = cli(f"evaluate --task demo --method random --strategy cmlm --seeds 0,1 --profile {profile} --dry-run").stdout
    assert (said.count("train cmlm"), said.count("search with cmlm")) == (1, 2)


def test_a_method_that_declares_no_passes_is_named_as_unknown(cli, profile):
    source = "from cfbench import Passes, method\n@method('mine'{})\ndef mine(item):\n    return []\n"
    command = f"evaluate --task demo --method mine --strategy erase --include-path . --profile {profile} --dry-run"
    Path("mine.py").write_text(source.format(""))
    assert re.search("attribute with mine .* unknown", cli(command).stdout)
    seconds = []
    for scores in (10**7, 10**9):
        Path("mine.py").write_text(source.format(f", passes=lambda units: Passes(scores={scores})"))
        shown = re.search(r"attribute with mine .*? ((\d+ days?, )?\d+:\d\d:\d\d)", cli(command).stdout)[1]
        seconds.append(pandas.Timedelta(shown).total_seconds())
    # Each estimate measures the machine's speed anew, so the factor of 100 is only roughly kept.
    assert seconds[0] >= 10 and 5 < seconds[1] / seconds[0] < 2000
    Path("mine.py").write_text(source.format(", passes=lambda: 1"))
    assert "must take the number of units" in cli(command, status=2).stderr


def test_a_long_run_starts_with_the_estimate(cli, profile, monkeypatch):
    monkeypatch.setattr(estimates, "LONG_RUN_SECONDS", 0)
    said = cli(f"evaluate --task demo --method random --strategy cmlm --limit 1 --profile {profile}").stderr
    assert said.index("Estimate for demo") < said.index("train cmlm") < said.index("Training")


def test_a_real_run_times_real_examples_and_loads_its_predictor_once(cli, profile, saved, monkeypatch):
    loads, load = [], transformers.PreTrainedModel.from_pretrained.__func__
    model = saved("bert")
    counted = classmethod(lambda *arguments, **options: loads.append(arguments[1]) or load(*arguments, **options))
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", counted)
    monkeypatch.setattr(timing, "time", Mock(perf_counter=count(0, 3600).__next__))  # each batch takes an hour
    said = cli(f"evaluate --task demo --method random --strategy erase --profile {profile} --model {model}").stderr
    assert re.search(r"predict +6 examples +[2-4]:\d\d:\d\d", said)  # two examples were timed
    assert len(loads) == 1


@pytest.mark.real
def test_downloads_are_named_with_their_size(cli, monkeypatch):
    monkeypatch.setattr(timing, "cached_file", lambda *_: None)
    said = cli("evaluate --task demo --method random --strategy erase --dry-run").stdout
    assert "SmolLM2-135M-Instruct (269.0 MB)" in said  # its model.safetensors has 269,060,552 bytes


@pytest.mark.parametrize(("most_tokens", "statements"), [(8, 1), (50, 2), (512, 4)])
def test_an_answer_that_is_yet_to_be_written_has_no_more_statements_than_fit_its_limit(most_tokens, statements):
    plan = Mock(**{"task.statements": True, "task.generation_kwargs.max_gen_toks": most_tokens})
    assert timing.count_statements(plan, Mock(**{"content.answer": None})) == statements
