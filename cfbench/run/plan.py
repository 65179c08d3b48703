"""A plan: one task with its predictor, methods and strategies, checked as far as possible without data or models."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cfbench.attribution.choosing import ChosenMethod, choose_methods, chosen_method, generator_label, outside_methods
from cfbench.attribution.registry import find_methods
from cfbench.config.files import validated
from cfbench.config.profile import HYPOTHESIS, NEUTRAL, EditorSpec, GeneratorSpec, PredictorSpec, Profile
from cfbench.config.settings import (
    FEWEST_MASKS,
    Settings,
    choose_levels,
    choose_strategies,
    parse_names,
    profile_for,
    with_default_score,
)
from cfbench.config.specs import AUTO
from cfbench.config.task import InferredTask, Task, TaskIndex
from cfbench.core.console import note
from cfbench.core.errors import UserError, unknown
from cfbench.core.selection import Levels
from cfbench.core.text import Example
from cfbench.data.examples import Split, TrainingRows, load_sample, load_split
from cfbench.predictors.source import external_kind
from cfbench.results.schema import BASELINE, ORACLE, PLACEBO, REVERSED
from cfbench.run.languages import with_editors_for_language

CONTROLS = (PLACEBO, REVERSED, ORACLE)
CALIBRATION_TEXTS = 64
BLIND_FOR_CONTEXTS = "overlap"
# On the user's contexts, 'all' allows a method as many passes of the model as erasure takes, within these bounds.
FEWEST_PASSES_ALLOWED, MOST_PASSES_ALLOWED = 80, 200
LONG_TEXT_UNITS = 60  # texts with labels have that limit only if they are longer
FEWEST_LEXICON_ROWS, LEXICON_ROWS_READ = 5, 200


@dataclass(frozen=True)
class Plan:
    task: Task
    profile: Profile
    predictor: PredictorSpec
    methods: list[ChosenMethod]
    strategies: dict[str, EditorSpec | None]  # None for a token strategy
    settings: Settings
    by_flips: Collection[str] = ()  # the strategies that only accompany the score, and are ranked by mask %
    uses_predictor: bool = True  # false only for a plan that just trains editors
    ood_methods: Collection[str] = ()  # the labels of those that get out-of-distribution rates even without --ood
    training_rows: Mapping[str, TrainingRows] = field(default_factory=dict)  # by task, where a suite pins them
    test_rows: frozenset[str] = frozenset()  # their ids, where a suite pins them
    twin_words: Mapping[str, Any] | None = None  # the fields of `twins.Changes`, where a suite pins them
    check_pins: Callable[[Any, bool], None] | None = None  # a suite's check of the `Run`, and whether it is a dry one

    @property
    def editors(self) -> list[EditorSpec]:
        return [editor for editor in self.strategies.values() if editor]

    @property
    def generators(self) -> dict[str, GeneratorSpec]:
        """Those that the methods use, by label."""
        names = (method.generator for method in self.methods)
        return {generator_label(name): self.profile.generators[name] for name in names if name}

    @property
    def other_models(self) -> dict[str, PredictorSpec]:
        """Those that methods explain in the predictor's place, by label."""
        return {one.resource: one.other_model for one in self.methods if one.resource and one.other_model}

    @property
    def editors_and_generators(self) -> dict[str, EditorSpec | GeneratorSpec]:
        """The models that write text, by label."""
        return {**self.generators, **{label: editor for label, editor in self.strategies.items() if editor}}

    @property
    def strategy_groups(self) -> list[list[str]]:
        """The strategies in the order in which they run.

        `neutral` comes first, and the editors that must be trained come last. The token strategies go together, since
        their rows begin alike. Each editor goes alone, so that only one is in memory.
        """
        editors = {label: editor for label, editor in self.strategies.items() if editor}
        neutral = [[label] for label, editor in editors.items() if not editor.steers]
        steering = [[label] for label, editor in editors.items() if editor.steers]
        token_strategies = [label for label in self.strategies if label not in editors]
        steering.sort(key=lambda group: editors[group[0]].training is not None)
        return [group for group in (*neutral, token_strategies, *steering) if group]

    @cached_property
    def predictor_task(self) -> Task:
        """The task that the predictor is trained on, if it is trained."""
        if not (wanted := self.predictor.trained_on):
            return self.task
        other, *more = TaskIndex(self.settings.include_paths).load([wanted.task])
        if more or other.labels != self.task.labels or list(other.columns) != list(self.task.columns):
            raise UserError(
                f"The predictor of '{self.task.task}' can't be trained on '{wanted.task}'. "
                "In 'trained_on', name one task with the same labels and fields."
            )
        return other.model_copy(update={"training_split": wanted.split or other.training_split})

    @property
    def limit(self) -> int:
        return self.settings.limit or self.profile.limit

    def test_split(self) -> Split:
        """Load the task's test examples, in the order from whose start the sample is taken."""
        return load_sample(self.task, self.settings.seed, self.limit, self.settings.data_dir, self.test_rows)

    @cached_property
    def levels(self) -> Levels:
        return choose_levels(self.settings)

    @property
    def has_steering_editor(self) -> bool:
        return any(editor.steers for editor in self.editors)

    def is_by_drop(self, strategy: str) -> bool:
        return self.settings.metric == "drop" and strategy not in self.by_flips

    @property
    def wants_aopc(self) -> bool:
        return self.settings.aopc or self.settings.naopc

    @property
    def measures_ood(self) -> bool:
        return any(map(self.wants_ood, self.methods))

    def wants_ood(self, method: ChosenMethod) -> bool:
        return self.settings.ood or method.label in self.ood_methods

    def wants_all_levels(self, method: ChosenMethod, strategy: str) -> bool:
        return self.settings.all_levels or self.is_by_drop(strategy) or self.wants_ood(method) or self.wants_aopc

    @property
    def method_seed(self) -> int:
        return self.settings.seed if self.settings.method_seed is None else self.settings.method_seed

    @property
    def predictor_name(self) -> str:
        """The predictor's name in results. Each twin has its own."""
        name = self.predictor.name_in_results
        return f"{name}+twin{self.settings.twin_seed or ''}" if self.task.twin else name


def make_plan(task: Task, settings: Settings, with_defaults: bool = True, examples: Sequence[Example] = ()) -> Plan:
    """Resolve the settings' names. Without defaults, the plan may have no methods or no strategies.

    `examples` are texts that the caller will explain in place of the task's own.
    """
    settings = replace(settings, ood=settings.ood or bool(settings.ood_model and not settings.ood_methods))
    profile = profile_for(settings, task)
    given, settings = settings, with_default_score(settings, task, profile)
    _check_measures(settings, task)
    known = find_methods(settings.include_paths if settings.imports_methods else (), settings.functions)
    asked = parse_names(settings.methods)
    if with_defaults and not (asked or settings.attributions):
        raise UserError(f"No method was named. Give --method with some of: {', '.join(sorted(known))}.")
    predictor = choose_predictor(profile, settings, task)
    if not task.labels:
        predictor = _without_labels(predictor, task, settings)
    if task.twin and external_kind(predictor):
        raise UserError(
            f"'{task.task}' alters a model's embeddings, and this model gives only scores. "
            "Give a transformers model, or use the task without +twin."
        )
    methods = choose_methods(asked, known, profile, task, predictor, settings.skips_misfits)
    if (units := _typical_units(task)) > (LONG_TEXT_UNITS if task.labels else 0):
        methods = _affordable(methods, [choice.label for choice in asked], units)
    taken = [*known, *(one.label for one in methods)]
    methods += outside_methods(settings.attributions, taken)
    choices = parse_names(settings.strategies if with_defaults else given.strategies)
    strategies = choose_strategies(choices, profile, task, settings.unit, settings.metric)
    if task.is_inferred:
        strategies = {label: editor and _avoiding_offence(editor) for label, editor in strategies.items()}
    if external_kind(predictor) and (
        unfit := [one for one, editor in strategies.items() if not editor and one != "erase"]
    ):
        note(f"Leaving out {', '.join(unfit)}: a model that gives only scores has no tokens to put in or to hide.")
        strategies = {label: editor for label, editor in strategies.items() if label not in unfit}
    if (asked and not methods and not settings.skips_misfits) or (with_defaults and not strategies):
        raise UserError(
            "Nothing that was named suits a model that gives only scores. "
            "Try --method erasure,lime --strategy neutral,erase."
        )
    # The paper's strategies keep the paper's metric where they only run because the profile lists them.
    only_accompany = task.labels and given.metric == AUTO and not (given.strategies or task.defaults.strategies)
    by_flips = [label for label in strategies if label != NEUTRAL] if only_accompany else []
    if with_defaults:
        _note_defaults(given, settings, task)
    generators = {method.generator for method in methods if method.generator}
    profile, strategies = with_editors_for_language(task, settings, profile, strategies, generators, examples)
    return Plan(task, profile, predictor, methods, strategies, settings, by_flips)


def _typical_units(task: Task) -> int:
    return task.typical_units if isinstance(task, InferredTask) else 0


def _avoiding_offence(editor: EditorSpec) -> EditorSpec:
    """People forward the reports on their own data, so there an editor writes no obscenity unless it is asked to."""
    return editor if editor.offensive else editor.model_copy(update={"offensive": "avoid"})


def _note_defaults(given: Settings, settings: Settings, task: Task) -> None:
    """Say which parts of the score were filled in."""
    options = []
    for name in ("unit", "top_k", "levels", "metric", "strategies"):
        if (value := getattr(settings, name)) and value != getattr(given, name):
            option = "strategy" if name == "strategies" else name.replace("_", "-")
            options.append(f"--{option} {value if isinstance(value, str) else ','.join(map(str, value))}")
    if options:
        length = f"texts of about {units:,} {settings.unit}s" if (units := _typical_units(task)) else ""
        note(f"Defaults for {length or task.task}: {' '.join(options)}")


def _check_measures(settings: Settings, task: Task) -> None:
    """Refuse wrong levels and metrics before any other work."""
    if task.statements and settings.metric == "mask_percent":
        raise UserError("mask_percent counts flips, and a statement has only a drop. Use --metric drop.")
    if task.output_type == "loglikelihood" and settings.metric == "mask_percent":
        raise UserError(
            "mask_percent counts flips, and a given answer that the model would not write can't flip. "
            "Use --metric drop."
        )
    choose_levels(settings)
    if 0 < settings.lds < FEWEST_MASKS:
        raise UserError(f"--lds is a rank correlation over its masks, so it needs at least {FEWEST_MASKS}. Try 32.")
    if settings.ood and settings.ood_methods:
        raise UserError("--ood judges every method's edits, and --ood-method only some. Give only one of them.")


def _affordable(methods: list[ChosenMethod], named: Collection[str], units: int) -> list[ChosenMethod]:
    """Leave out the methods that only 'all' brought in, and that are slow on texts of this length."""
    allowed = min(max(units + 1, FEWEST_PASSES_ALLOWED), MOST_PASSES_ALLOWED)
    slow = [one.label for one in methods if one.label not in named and one.rows(units) > allowed]
    if slow:
        note(
            f"Leaving out {', '.join(slow)}, which would take over {allowed} passes of the model for each text. "
            f"To include one, name it too, as in --method all,{slow[0]}."
        )
    return [method for method in methods if method.label not in slow]


def evaluation_plan(task: Task, settings: Settings, with_baselines: bool = False, answers: bool = False) -> Plan:
    """Make a plan, and add the reference methods that it needs.

    `with_baselines`, a ranking by drop gets `random` and the blind baselines. The paper's protocol has none of its own,
    and gets them only if the run `answers` which method to use.
    """
    possible = [control for control in CONTROLS if task.labels or control != PLACEBO]
    controls = possible if "all" in settings.controls else settings.controls
    for control in set(settings.controls) - {*CONTROLS, "all"}:
        raise unknown("control", control, CONTROLS)
    if PLACEBO in settings.controls and not task.labels:
        raise UserError(f"The placebo steers an editor toward a label, and '{task.task}' has no labels. Leave it out.")
    plan = make_plan(task, replace(settings, controls=controls))
    if PLACEBO in settings.controls and not plan.has_steering_editor:
        raise UserError(
            "The placebo steers an editor toward a label, and none of these strategies steers. Add one with --strategy."
        )
    if task.shortcut and not (plan.predictor.training or settings.model or settings.adapter):
        raise UserError(
            f"A predictor must be trained to follow the rule of '{task.task}', and the profile "
            f"'{plan.profile.profile}' trains none. Use --profile quick, or give the profile a 'planted_predictor'."
        )
    methods, has_baselines = list(plan.methods), answers or (with_baselines and plan.settings.metric == "drop")
    if (task.shortcut or ORACLE in controls or has_baselines) and BASELINE not in [method.label for method in methods]:
        note(f"Adding the method {BASELINE}, which the others are set against.")
        methods += choose_methods(parse_names([BASELINE]), find_methods(), plan.profile, task)
    for blind in _blind_baselines(task, settings) if has_baselines else ():
        if blind not in [method.label for method in methods]:
            note(f"Adding the blind baseline {blind}, which never asks the model. A useful method beats it.")
            methods += choose_methods(parse_names([blind]), find_methods(), plan.profile, task, plan.predictor)
    if task.shortcut:
        from cfbench.attribution.choosing import NOISES, TRUTH

        if any(method.method.name == TRUTH.name for method in methods):
            raise UserError(f"On a planted task, '{TRUTH.name}' is the true ranking. Rename your method.")
        labels = {noise: f"{TRUTH.name}:noise={noise:g}" if noise else TRUTH.name for noise in NOISES}
        methods += [chosen_method(label, TRUTH, {"noise": noise}) for noise, label in labels.items()]
    ood_methods = [choice.label for choice in parse_names(settings.ood_methods)]
    for label in sorted(set(ood_methods) - {method.label for method in methods}):
        raise unknown("method of this run for --ood-method:", label, [method.label for method in methods])
    return replace(plan, methods=methods, ood_methods=ood_methods)


def _blind_baselines(task: Task, settings: Settings) -> list[str]:
    """Name those that the task's data allow."""
    names = []
    try:
        if task.labels and task.training_split and task.doc_to_target and can_fit_lexicon(task, settings.data_dir):
            names.append("lexicon")
    except UserError as error:  # a copy of a data set may have only its test split
        note(f"Leaving out the blind baseline lexicon, which learns from the training rows. {error}")
    return [*names, BLIND_FOR_CONTEXTS] if task.fixed_fields or not task.labels else names


def can_fit_lexicon(task: Task, data_dir: Path | None = None) -> bool:
    """Tell whether the training rows are enough for the blind baseline `lexicon`, and leave rows to evaluate."""
    try:
        load_split(task, task.test_split, data_dir, most=1)
        examples = load_split(task, task.training_split or "", data_dir, most=LEXICON_ROWS_READ).examples
    except UserError as error:
        if "no usable rows" not in str(error):
            raise
        return False
    labels = [example.label for example in examples if example.label is not None]
    return len(labels) >= FEWEST_LEXICON_ROWS and len(set(labels)) > 1


def _without_labels(predictor: PredictorSpec, task: Task, settings: Settings) -> PredictorSpec:
    """Calibration and training need labels that all examples share."""
    if settings.calibrate or predictor.training:
        what, fix = ("calibrated", "--calibrate") if settings.calibrate else ("trained", "the profile's 'training'")
        raise UserError(f"'{task.task}' has no labels, so its predictor can't be {what}. Leave out {fix}.")
    return predictor.model_copy(update={"calibration_texts": 0})


def choose_predictor(profile: Profile, settings: Settings, task: Task | None = None) -> PredictorSpec:
    """A model or adapter named by the user is taken as it is: not calibrated, and not trained further."""
    chosen: dict[str, Any] = profile.predictor.model_dump()
    if name := settings.model or settings.adapter:
        chosen = {"model": name, "adapter": settings.adapter if settings.model else None}
    changes = {
        "prompt": settings.prompt_style,
        "num_fewshot": settings.num_fewshot,
        "name": settings.model_name,
        "calibration_texts": CALIBRATION_TEXTS if settings.calibrate else None,
        "truncate": bool(settings.max_tokens) or None,
        "max_tokens": settings.max_tokens,
        "target": settings.target,
        "threshold": settings.threshold,
        "function_to_apply": settings.function_to_apply,
        "truncation": settings.truncation,
        "truncation_side": settings.truncation_side,
        "chat_template_args": settings.chat_template_args,
        "hypothesis_template": settings.hypothesis_template or (HYPOTHESIS if settings.zero_shot else None),
    }
    if settings.hypothesis_template and settings.zero_shot is False:
        raise UserError("--hypothesis-template is for zero-shot classification. Leave it out, or --no-zero-shot.")
    for given in (task.predictor if isinstance(task, InferredTask) else {}, changes):
        chosen |= {key: value for key, value in given.items() if value is not None}
    return validated(PredictorSpec, chosen, "The predictor").served_by(settings.server)
