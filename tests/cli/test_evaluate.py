"""Whole runs of `cfbench evaluate` on tiny models."""

import json
from pathlib import Path

import pytest
import tiny
import yaml
from reading import outcomes, read

from cfbench.config.profile import load_profile
from cfbench.models import files, hardware

SEVEN = ["causal", "cmlm", "prompted", "erase", "unk", "mask", "att-zero"]
PAPER = "--unit token --metric mask_percent"
ACCELERATORS = [
    pytest.param("cuda", marks=pytest.mark.cuda),
    pytest.param("mps", marks=pytest.mark.mps),
]


def test_seven_methods_under_seven_strategies_to_a_leaderboard(cli, profile):
    said = cli(f"evaluate --task demo --method {tiny.PAPER_METHODS} --limit 3 --profile {profile} {PAPER}")
    assert said.stderr.count("the cache has none") == 2 and "Accuracy" in said.stderr and "mask %" in said.stdout
    assert len(list(Path("results").rglob("*.json"))) == 7
    summary, rows = read("results", "kernelshap")
    assert (summary["format_version"], summary["n"], summary["failures"]) == (3, 3, 0)
    assert set(summary["results"]) == set(SEVEN)
    assert summary["strategies"]["causal"]["weights"] and summary["setup"]["predictor"]["weights"]
    for name, figures in summary["results"].items():
        searches = [row["strategies"][name] for row in rows]
        assert figures["mask_percent"] == pytest.approx(sum(s["flipped_at"] or 50 for s in searches) / 3)
        assert figures["changed_other_text"] == 0
        for search in searches:
            assert search["flipped_at"] == next((s["percent"] for s in search["steps"] if s["margin"] < 0), None)
    assert all(len(row["scores"]) == len(row["units"]) and row["fields"]["text"] in row["prompt"] for row in rows)
    cli("leaderboard results --output site")
    assert all(name in Path("site/index.html").read_text() for name in [*SEVEN, "kernelshap"])


def test_records_depend_on_neither_batch_size_nor_limit_and_a_seed_retrains_nothing(cli, profile):
    command = f"evaluate --task demo --method gradnorm2,random --profile {profile}"
    cli(f"{command} --limit 4 --output large")
    cli("cache clear")
    assert "Training" not in cli(f"{command} --limit 2 --batch-size 1 --output small").stderr
    for method in ("gradnorm2", "random"):
        assert outcomes(read("small", method)[1]) == outcomes(read("large", method)[1][:2])
    assert "Training" not in cli(f"{command} --limit 1 --seed 1 --output other").stderr
    assert read("other", "random")[1][0]["id"] != read("large", "random")[1][0]["id"]


@pytest.mark.parametrize("name", ["paper", "paper-ft"])
def test_the_papers_profiles_on_tiny_models_of_their_architectures(name, cli, saved):
    content = load_profile(name).model_dump(mode="json")
    specs = [content["predictor"], *content["editors"].values()]
    for spec, architecture in zip(specs, ["gemma", "gpt_neox", "gpt_neox", "gptj"], strict=True):
        spec |= {"model": saved(architecture), "parameters": None}
    Path("tiny.yaml").write_text(yaml.safe_dump(content))
    # The recipes stay as they are, so the training split is cut instead.
    Path("data").mkdir()
    for split, texts in (("train", ["A dull film.", "A lovely film."]), ("test", ["Not good.", "A fine story."])):
        rows = [json.dumps({"text": text, "label": label}) for label, text in enumerate(texts)]
        Path(f"data/{split}.jsonl").write_text("\n".join(rows))
    Path("task.yaml").write_text("include: demo.yaml\ntask: cut\ndataset_path: ./data\n")
    cli(f"evaluate --task task.yaml --profile tiny.yaml --method {tiny.PAPER_METHODS}")
    cli("evaluate --task task.yaml --profile tiny.yaml --method kernelshap --strategy gptj:decoding=free")
    summary, _ = read("results", "kernelshap")
    assert set(summary["results"]) == {*content["strategies"], "gptj:decoding=free"}
    assert summary["method_identity"]["options"] == {"samples": 25, "extra": 32} and summary["failures"] == 0
    assert summary["results"]["gptj"]["changed_other_text"] == 0
    assert summary["results"]["gptj:decoding=free"]["changed_other_text"] > 0
    assert summary["setup"]["predictor"]["prompt_style"] == ("plain" if name == "paper" else "tuned")


def test_a_machine_too_small_is_told_before_any_download(cli, monkeypatch):
    monkeypatch.setattr(hardware, "_memory", lambda _: 8 * hardware.GIB)
    monkeypatch.setattr(files, "hf_hub_download", lambda *_, **__: pytest.fail("asked the hub"))
    assert "has 8 GiB" in cli("evaluate --task imdb --method ig --profile paper", status=2).stderr


def test_a_failing_outside_method_counts_as_never_flipped(cli, profile):
    Path("broken.py").write_text("from cfbench import method\n@method('broken')\ndef broken(item):\n    return [1]\n")
    said = cli(f"evaluate --task demo --method broken --strategy erase --include-path . --profile {profile}")
    assert "broken failed on 6 of 6 examples" in said.stderr
    summary, _ = read("results", "broken")
    assert (summary["n"], summary["failures"], summary["results"]["erase"]["mask_percent"]) == (6, 6, 50)


def test_texts_that_the_model_cannot_take_are_counted_and_replaced(cli):
    cli("evaluate --task demo --method random --strategy erase --limit 9 --model", tiny.save("m", "bert", window=40))
    summary, _ = read("results", "random")
    assert summary["n"] == 9 and summary["excluded"]["longer than the model's window of 40 tokens"] > 0


def test_a_few_shot_prompt(cli, saved):
    cli(f"evaluate --task demo --method random --strategy erase --limit 1 --num-fewshot 2 --model {saved('llama')}")
    prompt = read("results", "random")[1][0]["prompt"]
    assert prompt.count("The review is") == 3 and "is negative<" in prompt and "is positive<" in prompt


@pytest.mark.parametrize("device", [*ACCELERATORS, "cpu"])
def test_every_stage_runs_in_bfloat16(device, cli, profile):
    options = f"--task demo --method ig,erasure --device {device} --dtype bfloat16 --limit 1 --profile {profile}"
    cli(f"evaluate {options} --strategy causal:lora_rank=2,causal:decoding=free,cmlm,unk")
    summary, _ = read("results", "ig")
    assert summary["setup"]["predictor"]["dtype"] == "bfloat16" and summary["failures"] == 0


@pytest.mark.parametrize("device", [*ACCELERATORS, "cpu"])
def test_generators_and_features_run_in_bfloat16(device, cli, profile, saved):
    options = f"--task demo --device {device} --dtype bfloat16 --profile {profile} --model {saved('bert')}"
    cli(f"evaluate {options} --method lime-lm:samples=3 --strategy unk --limit 1")
    assert read("results", "lime-lm-samples=3")[0]["failures"] == 0
    assert "± 0.000" in cli(f"detect {options} --method ime --limit 20 --repeats 1 --trees 10").stdout


@pytest.mark.parametrize("device", ACCELERATORS)
def test_an_accelerator_gives_the_cpus_records(device, cli, profile):
    command = f"evaluate --task demo --method gradnorm2 --profile {profile} --dtype float32"
    for where in ("cpu", device):
        cli(f"{command} --device {where} --output {where}")
    assert outcomes(read(device, "gradnorm2")[1]) == outcomes(read("cpu", "gradnorm2")[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--task imbd --method ig", "Did you mean 'imdb'"),
        ("--task demo --method kernalshap", "Did you mean 'kernelshap'"),
        ("--task demo --method kernelshap:sample=3", "Did you mean 'samples'"),
        ("--task demo --method kernelshap:samples=0", "greater than 0"),
        ("--task demo --method ig:steps", "key=value"),
        ("--task demo --method ig --strategy attzero", "Did you mean 'att-zero'"),
        ("--task demo --method ig --strategy cmlm:decoding=free", "only a causal editor"),
        ("--task demo --method ig --profile smal", "Did you mean 'small'"),
        ("--task demo --method lime-lm:generator=cmml", "Did you mean 'cmlm'"),
        ("--task demo --method ime:samples=1", "greater than 1"),
        ("--task demo --method ig --unit phrase", "'sentence'"),
        ("--task kks_sl --method ig", "hdl.handle.net/11356/1115"),
        ("--task demo --method ig --limt 3", "--limit"),
        ("--task demo --method ig --device tpu", "no device 'tpu'"),
        ("--task demo --method ig --batch-size 0", "positive number"),
        ("--task demo --method ig --strategy erase --model ./absent", "./absent"),
    ],
)
def test_bad_input_gets_one_message(arguments, message, cli):
    said = cli(f"evaluate {arguments}", status=2)
    assert message in said.stderr and said.stdout == ""


def test_models_of_the_wrong_kind_are_refused_before_any_work(cli, saved, profile):
    command = f"evaluate --task demo --method ig --profile {profile}"
    said = cli(f"{command} --model {saved('bert', 'masked')}", status=2).stderr
    assert "cfbench train predictor" in said and "Training" not in said
    said = cli(f"{command} --strategy prompted:model={saved('gpt2')}", status=2).stderr
    assert "needs a masked language model" in said and "Accuracy" not in said
