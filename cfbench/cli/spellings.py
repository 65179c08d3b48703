"""Other ways to give the same options: a configuration file, and lm-eval's spellings."""

from pathlib import Path
from typing import Any, get_args, get_type_hints

import click

from cfbench.config.choices import split_names
from cfbench.config.files import read_yaml
from cfbench.errors import UserError, unknown
from cfbench.settings import BY_COMMAS, Settings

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
