"""Lists such as `kernelshap:samples=256,ig:steps=20,baseline=pad`, and the strategies that they name."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from cfbench.config.files import validated
from cfbench.config.profile import TOKEN_STRATEGIES, TRAINING_OPTIONS, EditorSpec, Profile, changed_training
from cfbench.config.task import Task
from cfbench.errors import UserError, unknown

EDITOR_OPTIONS = ("model", "guidance", "decoding", "extra_tokens", "beams", "window")


@dataclass
class Choice:
    name: str
    options: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """How results call it."""
        options = ",".join(f"{key}={value}" for key, value in sorted(self.options.items()))
        return f"{self.name}:{options}" if options else self.name


def split_names(lists: Iterable[str]) -> list[str]:
    return [name.strip() for text in lists for name in text.split(",") if name.strip()]


def parse_choices(lists: Iterable[str]) -> list[Choice]:
    choices: list[Choice] = []
    for piece in split_names(lists):
        name, *options = (part.strip() for part in piece.split(":"))
        if "=" not in name:
            choices.append(Choice(name))
        elif choices:
            options.insert(0, name)
        else:
            raise UserError(f"The option '{piece}' belongs to nothing. Write it as NAME:{piece}.")
        for option in options:
            key, _, value = option.partition("=")
            if not key or not value:
                raise UserError(f"Can't read the option '{option}'. Write it as {choices[-1].name}:key=value.")
            choices[-1].options[key.strip()] = value.strip()
    return list({choice.label: choice for choice in choices}.values())


def choose_strategies(choices: list[Choice], profile: Profile, task: Task) -> dict[str, EditorSpec | None]:
    """Each strategy's label, with its editor or None for a token strategy."""
    known = [*profile.editors, *TOKEN_STRATEGIES]
    if [choice.label for choice in choices] == ["all"]:
        choices = parse_choices(known)
    chosen: dict[str, EditorSpec | None] = {}
    for choice in choices or parse_choices(profile.strategies):
        if choice.name not in known:
            raise unknown("strategy", choice.name, known)
        if choice.name in profile.editors:
            chosen[choice.label] = _editor(choice, profile.editors[choice.name], task)
        elif choice.options:
            raise UserError(f"The strategy '{choice.name}' takes no options. Write it as {choice.name}.")
        else:
            chosen[choice.label] = None
    return chosen


def _editor(choice: Choice, editor: EditorSpec, task: Task) -> EditorSpec:
    if editor.kind == "prompted" and not task.cues:
        raise UserError(
            f"The '{choice.name}' editor needs a cue for each label, and the task '{task.task}' has none. "
            "Add 'cues' to the task file, or leave this editor out with --strategy."
        )
    allowed = EDITOR_OPTIONS + TRAINING_OPTIONS if editor.training else EDITOR_OPTIONS
    for key in choice.options:
        if key not in allowed:
            raise unknown(f"{choice.name} option", key, allowed)
    source = f"--strategy {choice.label}"
    changes: dict[str, Any] = {key: value for key, value in choice.options.items() if key in EDITOR_OPTIONS}
    if "model" in changes:
        changes["parameters"] = None
    if editor.training:
        recipe = {key: value for key, value in choice.options.items() if key in TRAINING_OPTIONS}
        changes["training"] = changed_training(editor.training, recipe, source)
    return validated(EditorSpec, editor.model_dump() | changes, source)
