"""cfbench train"""

import shutil
from pathlib import Path
from typing import Any

import click

from cfbench.cli import options
from cfbench.config.profile import Training, changed_training, load_profile
from cfbench.config.settings import Settings, choose_strategies, parse_names
from cfbench.core.console import note
from cfbench.core.errors import UserError
from cfbench.data.examples import in_seeded_order, load_split
from cfbench.run.plan import Plan, choose_predictor
from cfbench.run.planning import one_task

FULL_FINE_TUNING = Training(steps=300, learning_rate=5e-5)  # where the profile has no recipe for the model
LORA_RATE = 5e-4
steps = click.option("--steps", type=click.IntRange(min=1), help="Optimizer steps.")
learning_rate = click.option("--learning-rate", type=click.FloatRange(min=0, min_open=True), help="The peak rate.")
lora_rank = click.option("--lora-rank", type=click.IntRange(min=0), help="0 is full fine-tuning.")


@click.group()
def train() -> None:
    """Train an editor or a predictor on a task's training split, and print its folder."""


def _given(chosen: dict[str, Any], *names: str) -> dict[str, str]:
    """Take these options out of `chosen`, and return those that were given."""
    values = {name: chosen.pop(name) for name in names}
    return {name: str(value) for name, value in values.items() if value is not None}


@train.command()
@options.task
@options.profile("small")
@click.option(
    "--strategy", "--editor", "strategies", multiple=True, help="Editors, by commas. [default: the profile's]"
)
@click.option("--model", help="Start from this model instead of the profile's.")
@steps
@learning_rate
@lora_rank
@options.dry_run
@options.machine
def editor(task_name: str, dry_run: bool, **chosen: Any) -> None:
    """Train editors. 'evaluate' does this by itself where one is missing."""
    changes = _given(chosen, "model", "steps", "learning_rate", "lora_rank")
    settings = Settings(**chosen)
    task, _ = one_task(task_name, settings)
    profile = load_profile(settings.profile, task, settings.include_paths)
    trainable = [name for name, spec in profile.editors.items() if spec.training]
    choices = parse_names(settings.strategies or trainable)
    if not choices or any(choice.name in set(profile.strategies) - set(trainable) for choice in choices):
        raise UserError(f"Only these editors of '{profile.profile}' are trained: {', '.join(trainable) or 'none'}.")
    for choice in choices:
        choice.options |= changes
    specs = {label: spec for label, spec in choose_strategies(choices, profile, task).items() if spec and spec.training}

    from cfbench.run.estimates import announce
    from cfbench.run.starting import started

    with started([Plan(task, profile, profile.predictor, [], {**specs}, settings, uses_predictor=False)]) as runs:
        for run in runs:
            announce(run, [], dry_run)
            for label in () if dry_run else specs:
                click.echo(run.manager.folder(label))
                note(
                    f"Use it with: cfbench evaluate --task {task_name} --profile {settings.profile} --strategy {label}"
                )


@train.command()
@options.task
@options.profile("small-ft")
@click.option("--model", help="Start from this model. A causal one stays causal; any other gets a head.")
@click.option("--classifier", is_flag=True, help="Give a causal model a classification head too.")
@options.prompt_style
@steps
@learning_rate
@lora_rank
@click.option("--output", type=options.OUTPUT, help="Also copy the model to this new folder.")
@options.dry_run
@options.machine
def predictor(task_name: str, classifier: bool, dry_run: bool, output: Path | None, **chosen: Any) -> None:
    """Fine-tune a causal language model or a classifier.

    A causal model follows the profile's recipe; a classifier is fine-tuned in full for 300 steps.
    """
    changes = _given(chosen, "steps", "learning_rate", "lora_rank")
    settings = Settings(**chosen)
    task, _ = one_task(task_name, settings)
    profile = load_profile(settings.profile, task, settings.include_paths)
    if output and not dry_run and options.is_first_process():
        options.check_output(output)
        if any(output.iterdir()):
            raise UserError(f"{output} is not empty. Give a new folder with --output.")

    from cfbench.predictors.source import resolve_source
    from cfbench.run.estimates import announce
    from cfbench.run.model_manager import PREDICTOR
    from cfbench.run.quality import report_quality
    from cfbench.run.starting import started

    spec = choose_predictor(profile, settings)
    spec = spec.model_copy(update={"family": "classifier", "prompt": "auto"} if classifier else {})
    spec = spec.model_copy(
        update={"training": spec.training or FULL_FINE_TUNING, "trained_on": profile.predictor.trained_on}
    )
    is_own = not (settings.model or classifier)  # the profile's model, which needs no look-up before the memory check
    recipe = profile.predictor.training if is_own or resolve_source(spec).family == "causal" else None
    spec = spec.model_copy(update={"training": _changed(recipe or FULL_FINE_TUNING, changes)})
    with started([Plan(task, profile, spec, [], {}, settings)]) as runs:
        for run in runs:
            sample = in_seeded_order(load_split(task, task.test_split, settings.data_dir).examples, settings.seed)
            announce(run, sample, dry_run)
            if not dry_run and (folder := run.manager.folder(PREDICTOR)):
                folder = shutil.copytree(folder, output, dirs_exist_ok=True) if output else folder
                click.echo(folder)
                run.predict(sample)
                report_quality(run.predictions, task.labels)
                note(f"Use it with: cfbench evaluate --task {task_name} --model {folder}")


def _changed(recipe: Training, changes: dict[str, str]) -> Training:
    """LoRA takes about ten times the rate of full fine-tuning, so a switch between them brings its own."""
    changed = changed_training(recipe, changes, "The training options")
    if "learning_rate" in changes or bool(changed.lora) == bool(recipe.lora):
        return changed
    return changed.model_copy(update={"learning_rate": LORA_RATE if changed.lora else FULL_FINE_TUNING.learning_rate})
