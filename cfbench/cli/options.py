"""Options that several commands share. Their names are those of the fields of `Settings`."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from cfbench.cli import completion
from cfbench.cli.spellings import read_config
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
    if value.partition(":")[0] == "auto":  # lm-eval also has auto:N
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


def profile(default: str | None) -> Decorator:
    return click.option(
        "--profile",
        default=default,
        shell_complete=completion.profiles,
        help=f"A profile's name or YAML file. [default: {default or 'small; without --task, quick'}]",
    )


def suite(default: str | None, purpose: str = "A suite's name or YAML file.") -> Decorator:
    return click.option("--suite", default=default, show_default=True, help=purpose)


_task = partial(click.option, "--task", shell_complete=completion.tasks)
task = _task("task_name", required=True, help="A task's name or YAML file.")
task_if_any = _task("task_name", help="A task's name or YAML file.")
tasks = _task("--tasks", "tasks", multiple=True, help="Tasks, groups or YAML files, by commas.")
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
model = click.option("--model", help="Another predictor: a hub id, a folder, a LoRA adapter, or FILE.py:FUNCTION.")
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
    click.option(
        "--apply-chat-template", "--apply_chat_template", is_flag=True, help="The same as --prompt-style chat."
    ),
    click.option("--calibrate", is_flag=True, help="Subtract each label's mean score on training texts."),
    click.option("--max-tokens", type=click.IntRange(min=8), help="Cut longer texts to this many, with any prompt."),
    click.option("--trust-remote-code", "--trust_remote_code", is_flag=True, help="Run the predictor's own code."),
    click.option(
        "--model-args", "--model_args", metavar="KEY=VALUE,…", help="As in lm-eval: pretrained, revision, peft, dtype."
    ),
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
    "--method",
    "methods",
    multiple=True,
    shell_complete=completion.methods,
    help="Methods, by commas, or all. Options go as in kernelshap:samples=256.",
)
config = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    is_eager=True,
    expose_value=False,
    callback=read_config,
    help="A YAML file with any of these options.",
)
own_data = _together(
    click.option("--data", type=click.Path(exists=True, path_type=Path), help="Your own table, in place of --task."),
    click.option("--text-column", "text_columns", multiple=True, help="Its texts' column. Twice for a pair."),
    click.option("--label-column", help="Its labels' column, or none."),
    click.option("--header/--no-header", default=True, help="Without a header, the columns are 1, 2, …"),
    click.option("--sheet", help="A workbook's sheet."),
    click.option("--encoding", help="Such as cp1252, where the guess is wrong."),
    click.option("--labels", multiple=True, help="By commas: a causal LM's label words, or names for the outputs."),
    click.option("--label-map", multiple=True, metavar="VALUE=LABEL,…", help="What the file's values stand for."),
    click.option("--prompt", help="For a causal LM, such as 'Review: {text}\\nSentiment:'."),
    click.option("--cue", "cues", multiple=True, metavar="LABEL=WORDS", help="What steers the editor to a label."),
    click.option(
        "--train-share",
        type=click.FloatRange(0, 1, min_open=True, max_open=True),
        help="Of the rows, kept apart from the evaluation. [default: none, unless something must learn]",
    ),
)
attribution = _together(
    config,
    own_data,
    methods,
    profile(None),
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
        shell_complete=completion.strategies,
        help="Strategies, by commas, or all. Options go as in causal:decoding=free. [default: the profile's]",
    ),
    click.option("--all-levels", is_flag=True, help="Go on after the first flip."),
)
