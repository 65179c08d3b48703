"""The commands other than `evaluate`, and the help texts of all commands."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from cfbench.cli.main import COMMANDS, main


def test_explain_prints_the_row_that_evaluate_writes(cli, profile):
    options = f"--task demo --method random --strategy prompted,erase --profile {profile}"
    cli(f"evaluate {options} --limit 1 --no-fitness")
    written = json.loads(next(Path("results").rglob("*.jsonl")).read_text())
    explained = json.loads(cli(f"explain {options} --json --text", written["fields"]["text"]).stdout)
    assert explained == written | {"gold": None}


def test_explain_shows_the_text_as_text(cli, profile):
    command = f"explain --task demo --method gradnorm2 --strategy prompted,att-zero --profile {profile} --text"
    shown = cli(command, "[bold]A čudovit[/bold] :smile: \x1b[2J film").stdout
    assert "[bold]A čudovit[/bold] :smile:" in shown and "\x1b" not in shown
    assert "prompted:" in shown and "⟦" in shown


@pytest.mark.parametrize(("text", "message"), [("  ", "empty"), ("film " * 400, "longer than the model's window")])
def test_explain_refuses_what_it_cannot_explain(text, message, cli, profile):
    assert message in cli(f"explain --task demo --method ig --profile {profile} --text", text, status=2).stderr


def test_evaluate_uses_the_editor_that_train_made(cli, profile):
    said = cli(f"train editor --task demo --profile {profile} --strategy cmlm --steps 3")
    assert json.loads(Path(said.stdout.strip(), "cfbench.json").read_text())["log"]["steps"] == 3
    suggested = said.stderr.split("Use it with: cfbench ")[1]
    assert "Training" not in cli(f"{suggested} --method random --limit 1").stderr
    assert "are trained: causal, cmlm" in cli("train editor --task demo --strategy prompted", status=2).stderr


@pytest.mark.parametrize(
    ("model", "more", "family", "file"),
    [
        (["llama"], "", "causal", "adapter_config.json"),
        (["llama"], "--classifier", "classifier", "model.safetensors"),
        (["distilbert", "masked"], "", "classifier", "model.safetensors"),
    ],
)
def test_a_trained_predictor_can_be_evaluated(model, more, family, file, cli, saved):
    said = cli(f"train predictor --task demo --model {saved(*model)} --steps 2 --output mine {more}")
    assert "Accuracy" in said.stderr and Path("mine", file).exists()
    cli("evaluate --task demo --model mine --method gradinp --strategy mask --limit 2")
    predictor = json.loads(next(Path("results").rglob("*.json")).read_text())["setup"]["predictor"]
    assert predictor["family"] == family and predictor.get("prompt_style", "tuned") == "tuned"
    assert "not empty" in cli("train predictor --task demo --output mine", status=2).stderr


@pytest.mark.parametrize(
    ("what", "name"), [("tasks", "imdb_long"), ("methods", "kernelshap"), ("strategies", "gptj"), ("profiles", "quick")]
)
def test_ls(what, name, cli):
    assert name in cli(f"ls {what}").stdout


def test_a_leaderboard_needs_results(cli):
    assert "There are no results" in cli("leaderboard .", status=2).stderr


def test_help_and_ls_import_nothing_heavy(cli):
    code = (
        "import sys; from cfbench.cli.main import main; main([sys.argv[1]], standalone_mode=False); print(*sys.modules)"
    )
    for argument, unwanted in (("--help", {"numpy", "pydantic"}), ("ls", {"torch", "huggingface_hub"})):
        said = subprocess.run([sys.executable, "-c", code, argument], capture_output=True, text=True, check=True).stdout
        assert not unwanted & set(said.splitlines()[-1].split())
    for command in COMMANDS:
        assert command in cli("--help").stdout and "Usage" in cli(f"{command} --help").stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_explains_every_option_and_its_examples_use_real_ones(name):
    def resolve(words):
        command = main
        while isinstance(command, click.Group) and words:
            command = command.get_command(click.Context(command), words.pop(0))
        return command

    command = resolve([name])
    assert "Example" in command.help
    for part in [command, *getattr(command, "commands", {}).values()]:
        assert all(option.help or option.hidden for option in part.params if isinstance(option, click.Option))
        for line in part.help.splitlines():
            if line.strip().startswith("cfbench "):
                words = shlex.split(line)[1:]
                spellings = {spelling for option in resolve(words).params for spelling in option.opts}
                assert {word for word in words if word.startswith("--")} <= spellings
