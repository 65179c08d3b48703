"""The settings of a run, from the command line or from Python: their lists of `NAME:key=value`, and their defaults."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cfbench.config.files import validated
from cfbench.config.profile import (
    NEUTRAL,
    TOKEN_STRATEGIES,
    TRAINING_OPTIONS,
    EditorSpec,
    Profile,
    changed_training,
    load_profile,
    neutral_editor,
)
from cfbench.config.server import Server, base_url
from cfbench.config.specs import (
    AUTO,
    IN_PLACE_OF_A_TASK,
    MachineSpec,
    MeasureSpec,
    MethodSpec,
    ModelOptions,
    SearchSpec,
    ServerSpec,
    TaskSpec,
    options_in,
)
from cfbench.config.task import Defaults, Task
from cfbench.core.errors import UserError, unknown
from cfbench.core.selection import DEFAULT_LEVELS, Levels

EDITOR_OPTIONS = ("model", "guidance", "decoding", "extra_tokens", "beams", "window", "offensive")
FEWEST_MASKS = 3  # for a rank correlation


@dataclass(frozen=True)
class Settings(TaskSpec, ModelOptions, ServerSpec, MethodSpec, SearchSpec, MeasureSpec, MachineSpec):
    """What the user asked for: the options of specs.py, and what only the calling code can say.

    What cfbench infers from a table or a model is not here, but in the `InferredTask`.
    """

    recommends: bool = False  # the run ranks methods on the user's data, which must give rows for a lexicon too
    makes_edits: bool = True  # without edits, no editor needs cues or training rows
    skips_misfits: bool = False  # skip methods that don't suit the predictor instead of refusing them
    imports_methods: bool = True  # if not, the include paths give only tasks and profiles

    # For objects that a Python caller passes
    functions: Sequence[Any] = ()  # `Method` objects, which `methods` may name
    in_memory: Sequence[str] = ()  # the keywords, such as "model", whose value was an object
    model_name: str | None = None  # in results
    truncation: Literal["only_first", "only_second"] | None = None  # a pipeline's

    @property
    def server(self) -> Server | None:
        if (self.model or "").startswith(("http://", "https://")):
            raise UserError("Give a server's address as --base-url, and the name of its model as --model.")
        if not self.base_url:
            for name, option in options_in(ServerSpec).items():
                if getattr(self, name) != getattr(Settings, name):
                    raise UserError(f"{option.flag} is for a served model. Give --base-url, or leave it out.")
            return None
        if not self.model or "model" in self.in_memory:
            raise UserError("--base-url needs the name of the served model. Give it as --model.")
        is_chat = self.api == "auto" and self.base_url.rstrip("/").endswith("/chat/completions")
        asking = self.concurrency, self.timeout, self.max_retries, self.batch_size
        return Server(base_url(self.base_url), "chat" if is_chat else self.api, self.tokenizer, *asking)

    def repeating_options(self) -> dict[str, Any]:
        """Return the given options that decide what is explained, as plain data. Objects are left out."""
        names = [*IN_PLACE_OF_A_TASK, *options_in(ModelOptions), *options_in(ServerSpec)]
        names += ["include_paths", "dtype", "device_map"]
        unused = {"cues", *self.in_memory, *["profile"] * bool(self.model or self.adapter)}
        options: dict[str, Any] = {}
        for name in (name for name in names if name not in unused):
            if isinstance(value := getattr(self, name), list | tuple):
                options |= {name: list(map(str, value))} if value else {}
            elif value not in (getattr(Settings, name), ""):
                options[name] = value if isinstance(value, bool | int | float | dict) else str(value)
        return options


@dataclass
class NameWithOptions:
    """A method or strategy as the user wrote it, such as `causal:guidance=3`."""

    name: str
    options: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """Returns the name used in results, with the options in sorted order."""
        options = ",".join(f"{key}={value}" for key, value in sorted(self.options.items()))
        return f"{self.name}:{options}" if options else self.name


def choose_levels(settings: Settings) -> Levels:
    if settings.levels and settings.top_k:
        raise UserError("Give the levels as percents with --levels or as counts with --top-k, but not both.")
    if not (values := tuple(sorted(set(settings.levels or settings.top_k)))):
        return DEFAULT_LEVELS
    if settings.levels and not 1 <= values[0] <= values[-1] <= 100:
        raise UserError("--levels takes percents from 1 to 100, such as 2,5,10.")
    if values[0] < 1:
        raise UserError("--top-k takes numbers of units from 1 up, such as 1,2,3.")
    if len(values) < 2 and settings.metric == "mask_percent":
        raise UserError("With one level, every method has the same mask %. Give more levels, or add --metric drop.")
    return Levels(values, are_counts=bool(settings.top_k))


def split_names(lists: Iterable[str]) -> list[str]:
    return [name.strip() for text in lists for name in text.split(",") if name.strip()]


def parse_names(lists: Iterable[str]) -> list[NameWithOptions]:
    """Parses comma-separated lists such as 'causal:guidance=3,beams=2,erase', dropping duplicates.

    A piece of the form key=value is an option of the name before it.
    """
    choices: list[NameWithOptions] = []
    for piece in split_names(lists):
        name, *options = (part.strip() for part in piece.split(":"))
        if "=" not in name:
            choices.append(NameWithOptions(name))
        elif choices:
            options.insert(0, name)
        else:
            raise UserError(f"The option '{piece}' has no name before it. Write it as NAME:{piece}.")
        for option in options:
            key, _, value = option.partition("=")
            if not key or not value:
                raise UserError(f"Can't read the option '{option}'. Write it as {choices[-1].name}:key=value.")
            choices[-1].options[key.strip()] = value.strip()
    return list({choice.label: choice for choice in choices}.values())


def choose_strategies(
    choices: list[NameWithOptions], profile: Profile, task: Task, unit: str = "word", metric: str = "drop"
) -> dict[str, EditorSpec | None]:
    """Maps each chosen strategy's label to its editor, or to None for a token strategy."""
    known = [*profile.editors, *TOKEN_STRATEGIES]
    if [choice.label for choice in choices] == ["all"]:
        choices = parse_names(
            [*[NEUTRAL] * (metric == "drop"), *known] if task.labels else [NEUTRAL, *TOKEN_STRATEGIES]
        )
    known.append(NEUTRAL)
    if not task.labels and (steered := [choice.name for choice in choices if choice.name in profile.editors]):
        raise UserError(
            f"The '{steered[0]}' editor rewrites a text toward a label, and '{task.task}' has no labels. "
            f"Use --strategy {NEUTRAL}, or one of {', '.join(TOKEN_STRATEGIES)}."
        )
    chosen: dict[str, EditorSpec | None] = {}
    for choice in choices:
        if choice.name not in known:
            raise unknown("strategy", choice.name, known)
        if choice.name == NEUTRAL and NEUTRAL not in profile.editors:
            chosen[choice.label] = neutral_editor(profile, choice.options, unit)
        elif choice.name in profile.editors:
            chosen[choice.label] = _editor_with_options(choice, profile.editors[choice.name], task)
        elif choice.options:
            raise UserError(f"The strategy '{choice.name}' takes no options. Write it as {choice.name}.")
        else:
            chosen[choice.label] = None
    return chosen


def _editor_with_options(choice: NameWithOptions, editor: EditorSpec, task: Task) -> EditorSpec:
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


# The default score is how far the margin drops when the `neutral` editor replaces a method's top words. Each part of it
# is taken from the first that gives one: the user, the task's `defaults`, the profile, and this file.

UNIT, METRIC = "word", "drop"
# The default methods for citations, which anyone may use. The second is for a model that the first can't explain.
CITING_METHOD, EXACT_CITING_METHOD = "cached-ablation:alone=0.75", "leave-in-out"
TASK_PROFILE, OWN_DATA_PROFILE = "small", "quick"


def profile_for(settings: Settings, task: Task | None) -> Profile:
    """Load the chosen profile or the default one. Without a task, it is for one that is yet to be inferred."""
    default = TASK_PROFILE if task and not task.is_inferred else OWN_DATA_PROFILE
    return load_profile(settings.profile or default, task, settings.include_paths)


def with_default_score(settings: Settings, task: Task, profile: Profile) -> Settings:
    """Fill in the unit, the levels, the metric and the strategies."""
    own = task.defaults
    if not (settings.levels or settings.top_k):
        settings = replace(settings, levels=own.levels, top_k=own.top_k)
    settings = with_unit_and_metric(settings, own, profile if task.labels else None)
    usual = strategies_for_labels(settings, profile, task.is_inferred) if task.labels else [NEUTRAL, "erase"]
    return replace(settings, strategies=settings.strategies or own.strategies or usual)


def with_unit_and_metric(settings: Settings, task: Defaults, profile: Profile | None) -> Settings:
    filled = {}
    for name, usual in (("unit", UNIT), ("metric", METRIC)):
        if getattr(settings, name) == AUTO:
            filled[name] = getattr(task, name) or getattr(profile, name, None) or usual
    return replace(settings, **filled)  # type: ignore[arg-type]


def strategies_for_labels(settings: Settings, profile: Profile, is_own_data: bool) -> list[str]:
    """Return the strategies of a run on labels where neither the user nor the task names any.

    The profile's strategies follow `neutral`. On the user's own data, they run only if something asks for them.
    """
    if with_unit_and_metric(settings, Defaults(), profile).metric != METRIC:
        return profile.strategies
    is_asked_for = settings.cues or settings.aopc or settings.naopc or set(settings.controls) - {"reversed", "oracle"}
    if is_own_data and profile.profile == OWN_DATA_PROFILE and not is_asked_for:
        return [NEUTRAL]
    return [NEUTRAL, *profile.strategies]
