"""Options that several commands share. Their names are those of the fields of `Settings`."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from cfbench.config.choices import split_names
from cfbench.config.task import Task, TaskIndex
from cfbench.errors import UserError
from cfbench.plan import Settings
from cfbench.storage import ensure_writable

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
OUTPUT = click.Path(file_okay=False, path_type=Path)


def _together(*options: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _batch_size(_context: click.Context, _option: click.Parameter, value: str) -> int | None:
    if value == "auto":
        return None
    if value.isdecimal() and int(value) > 0:
        return int(value)
    raise click.BadParameter(f"{value!r} is neither a positive number nor 'auto'.")


def is_first_process() -> bool:
    """Under a launcher, the one that writes the output."""
    return int(os.environ.get("WORLD_SIZE") or 1) < 2 or os.environ.get("RANK") == "0"


def check_output(folder: Path) -> None:
    if is_first_process():
        ensure_writable(folder, "Give another folder with --output.")


def named_tasks(lists: Iterable[str], settings: Settings) -> list[Task]:
    if not (found := TaskIndex(settings.include_paths).load(split_names(lists))):
        raise UserError("No task was named. 'cfbench ls tasks' lists them.")
    return found


def one_task(name: str, settings: Settings) -> Task:
    tasks = TaskIndex(settings.include_paths).load([name])
    if len(tasks) != 1:
        raise UserError(f"'{name}' is a group. Name one of its tasks: {', '.join(task.task for task in tasks)}.")
    return tasks[0]


def profile(default: str) -> Decorator:
    return click.option("--profile", default=default, show_default=True, help="A profile's name or YAML file.")


task = click.option("--task", "task_name", required=True, help="A task's name or YAML file.")
tasks = click.option(
    "--task", "--tasks", "tasks", multiple=True, required=True, help="Tasks, groups or YAML files, by commas."
)
output = click.option(
    "--output", "--output_path", type=OUTPUT, default="results", show_default=True, help="Where results go."
)
include_path = click.option(
    "--include-path",
    "--include_path",
    "include_paths",
    type=FOLDER,
    multiple=True,
    help="A folder with more tasks, profiles and methods.",
)
dry_run = click.option(
    "--dry-run", is_flag=True, help="Only print the work, the downloads and the time that it will take."
)
model = click.option("--model", help="Another predictor: a hub id, a folder or a LoRA adapter.")
prompt_style = click.option(
    "--prompt-style",
    type=click.Choice(["plain", "chat", "tuned"]),
    help="Which of the task's prompts a causal model gets.",
)
predictor = _together(
    model,
    click.option("--adapter", help="A LoRA adapter to put on --model."),
    prompt_style,
    click.option("--num-fewshot", "--num_fewshot", type=click.IntRange(min=0), help="Solved examples in the prompt."),
)
machine = _together(
    click.option("--device", default="auto", show_default=True, help="cpu, cuda, cuda:N or mps."),
    click.option(
        "--dtype",
        type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
        default="auto",
        help="auto is bfloat16 on a GPU that has it, otherwise float32.",
    ),
    click.option(
        "--batch-size",
        "--batch_size",
        default="auto",
        callback=_batch_size,
        metavar="N|auto",
        help="Rows in one pass. auto fills a pass by tokens.",
    ),
    click.option(
        "--device-map",
        type=click.Choice(["auto"]),
        help="Spread a model that is larger than one card over all of them.",
    ),
    click.option("--data-dir", type=FOLDER, help="Searched for data before the hub. [default: CFBENCH_DATA_DIR]"),
    include_path,
)
limit = click.option("--limit", type=click.IntRange(min=1), help="Examples for each task. [default: the profile's]")
methods = click.option(
    "--method", "methods", multiple=True, help="Methods, by commas, or all. Options go as in kernelshap:samples=256."
)
attribution = _together(
    methods,
    profile("small"),
    predictor,
    click.option("--seed", default=0, show_default=True, help="Picks the sample and breaks ties."),
    click.option("--method-seed", type=int, help="The methods' randomness. [default: --seed]"),
    click.option(
        "--unit",
        type=click.Choice(["token", "word", "sentence"]),
        default="token",
        show_default=True,
        help="What gets a score and is replaced.",
    ),
    machine,
)
search = _together(
    click.option(
        "--strategy",
        "strategies",
        multiple=True,
        help="Strategies, by commas, or all. Options go as in causal:decoding=free. [default: the profile's]",
    ),
    click.option("--all-levels", is_flag=True, help="Go on after the first flip."),
)
