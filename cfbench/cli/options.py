"""Options that several commands share. Their names are those of the fields of `Settings`."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args, get_type_hints

import click

from cfbench.cli import completion
from cfbench.config.files import read_yaml
from cfbench.config.settings import BY_COMMAS, Settings, split_names
from cfbench.core.errors import UserError, unknown
from cfbench.core.files import ensure_writable

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
OUTPUT = click.Path(file_okay=False, path_type=Path)
MODEL_ARGUMENTS = {
    "pretrained": "model",
    "revision": "revision",
    "peft": "adapter",
    "dtype": "dtype",
    "device": "device",
    "max_length": "max_tokens",
    "trust_remote_code": "trust_remote_code",
}
_BACKENDS = ("hf", "huggingface", "hf-auto")  # what lm-eval's --model names


def read_settings(chosen: dict[str, Any]) -> Settings:
    own = dict(chosen)
    if own.pop("apply_chat_template", False):
        if own["prompt_style"] not in (None, "chat"):
            raise UserError("--apply-chat-template is --prompt-style chat. Give one of the two.")
        own["prompt_style"] = "chat"
    arguments = _model_arguments(own.pop("model_args", None) or "")
    revision = arguments.pop("revision", None)
    if own.get("model") in _BACKENDS and "model" in arguments:
        own["model"] = None
    for name, value in arguments.items():
        if own[name] not in (getattr(Settings, name), value):
            raise UserError(f"--model_args and --{name.replace('_', '-')} say different things. Give one of the two.")
        own[name] = value
    if revision not in (None, "main"):  # lm-eval's default, which it also accepts with a folder
        role = "model" if own.get("model") else "adapter"
        own[role] = _at_revision(own.get(role), revision)
    for name in own.keys() & BY_COMMAS:
        own[name] = split_names(own[name])
    own["profile"] = own["profile"] or ""  # the default depends on whether there is a task
    return Settings(**own)


def _at_revision(name: str | None, revision: str) -> str:
    if not (name and revision):
        raise UserError("--model_args revision needs a model and a value, as in pretrained=OWNER/MODEL,revision=v1.")
    if Path(name).exists() or ":" in name:
        raise UserError(f"Only a model on the hub has revisions, and {name} is local. Leave out revision={revision}.")
    if "@" in name:
        raise UserError(f"{name} names a revision already. Leave out revision={revision}.")
    return f"{name}@{revision}"


def _model_arguments(text: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    kinds = {"dtype": click.Choice(get_args(get_type_hints(Settings)["dtype"])), "max_length": click.INT}
    for entry in split_names([text]):
        key, _, value = (part.strip() for part in entry.partition("="))
        if key not in MODEL_ARGUMENTS:
            raise unknown("key of --model_args:", key, MODEL_ARGUMENTS)
        kind = kinds.get(key, click.BOOL if key == "trust_remote_code" else click.STRING)
        try:
            found[MODEL_ARGUMENTS[key]] = kind.convert(
                "float32" if value == "float" else value.strip("'\""), None, None
            )
        except click.BadParameter as error:
            raise UserError(f"--model_args {entry}: {error.message}") from error
    return found


def read_config(context: click.Context, _option: click.Parameter, path: Path | None) -> None:
    """The file's values become the options' defaults, so the command line wins."""
    if path is None or context.resilient_parsing:
        return
    options = {
        spelling.lstrip("-").replace("-", "_"): (option, spelling in option.secondary_opts)
        for option in context.command.params
        for spelling in (option.name or "", *option.opts, *option.secondary_opts)
        if option.name != "config"
    }
    defaults = {}
    for key, value in read_yaml(path).items():
        if (name := str(key).replace("-", "_")) not in options:
            raise UserError(f"{path}: {unknown('option', name, options)}")
        option, is_negated = options[name]
        if value is None:
            continue
        entries = [f"{a}={'' if b is None else b}" for a, b in value.items()] if isinstance(value, dict) else value
        entries = [str(entry) for entry in (entries if isinstance(entries, list) else [entries])]
        if "trust_remote_code" in (name, *_model_arguments(",".join(entries) if name == "model_args" else "")):
            raise UserError(f"{path} can't allow remote code. Give --trust-remote-code on the command line.")
        try:
            own: Any = entries if option.multiple else ",".join(entries)
            own = not click.BOOL.convert(own, None, None) if is_negated else own
            option.type_cast_value(context, own)
        except click.BadParameter as error:
            raise UserError(f"{path}: '{key}': {error.message}") from error
        defaults[option.name] = own
    context.default_map = defaults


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
