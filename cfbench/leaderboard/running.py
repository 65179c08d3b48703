"""Planning a suite's runs, checking them against its pins, and running them."""

import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from cfbench.attribution.choosing import ChosenMethod
from cfbench.config.profile import ModelSpec, PredictorSpec
from cfbench.config.settings import Settings
from cfbench.core.cache import Cache
from cfbench.core.console import counted, note, warn
from cfbench.core.errors import UserError
from cfbench.core.selection import LEVELS
from cfbench.core.text import Example
from cfbench.data.examples import examples_digest
from cfbench.infer.plans import load_task
from cfbench.leaderboard.rules import cost_misfit, misfit, model_misfit, one_sample_each, why_outdated
from cfbench.leaderboard.suites import BOARD, Pin, Suite, SuiteRun, TwinWords, run_name
from cfbench.results.files import LazyResult, summaries_in
from cfbench.results.findings import changed_keys
from cfbench.results.schema import BASELINE, ORACLE, SAMPLE_ANSWERS, Result, Summary, is_current
from cfbench.run.plan import Plan, evaluation_plan
from cfbench.run.resuming import has_unversioned_model

if TYPE_CHECKING:
    from cfbench.run.runner import Run

# All other settings are the suite's.
FREE = ("methods", "attributions", "include_paths", "imports_methods", "data_dir", "device", "batch_size", "device_map")
_USUAL: dict[str, tuple[object, ...]] = {"dtype": ("auto", "float32"), "fitness": (True,)}
Spec = TypeVar("Spec", bound=ModelSpec)


class Job(NamedTuple):
    """Methods to run on some examples of a suite's run."""

    run: SuiteRun
    examples: list[Example]
    labels: list[str]  # the methods that the entry's process runs, with their options
    beside: Sequence[str] = ()  # built-in methods that this process runs on the same examples
    twin_seed: int | None = None  # of a twin other than the suite's
    is_small: bool = False  # the examples are the run's small sample


def plan_of(suite: Suite, run: SuiteRun, given: Settings, twin_seed: int | None = None) -> Plan:
    """Without the methods that don't suit its predictor. With a `twin_seed`, it has another twin than the suite's."""
    settings = Settings(
        **{name: getattr(given, name) for name in FREE},
        profile=run.profile,
        strategies=suite.strategies,
        limit=suite.limit_of(run),
        unit=run.unit or suite.unit,
        levels=() if run.top_k else LEVELS,
        top_k=run.top_k,
        metric=suite.metric,
        seed=suite.seed,
        twin_seed=twin_seed,
        dtype="float32",
        fitness=True,
        skips_misfits=True,
    )
    if not (settings.methods or settings.attributions):
        settings = replace(settings, methods=[*run.methods, *run.slow_methods])
    return _pinned(evaluation_plan(load_task(run.task, settings), settings), suite, run)


def bare_plan(suite: Suite, run: SuiteRun, include_paths: Sequence[Path] = ()) -> Plan:
    """Return the run's plan for its data and models. It has only the baseline, and imports no method's code."""
    return plan_of(suite, run, Settings(methods=[BASELINE], include_paths=include_paths, imports_methods=False))


def _pinned(plan: Plan, suite: Suite, run: SuiteRun) -> Plan:
    """The plan with the suite's revisions of its models, and the suite's rows of its training splits."""
    from cfbench.models.files import pin_digest

    pins = {name: pin for name, pin in suite.model_pins(run).items() if not Path(name).is_dir()}

    def at_revision(spec: Spec) -> Spec:
        if not (pin := pins.get(spec.model)):
            return spec
        if pin.files:
            pin_digest(spec.model, pin.revision, pin.files)
        return spec.model_copy(update={"model": f"{spec.model}@{pin.revision}"})

    def under_its_name(spec: PredictorSpec) -> PredictorSpec:
        """A predictor's name in results stays without the revision."""
        return at_revision(spec).model_copy(update={"name": spec.name_in_results}) if spec.model in pins else spec

    predictor, run_pin = under_its_name(plan.predictor), suite.pins.get(run.name)
    twin = run_pin.twin if run_pin and plan.settings.twin_seed is None else None
    generators = {name: at_revision(spec) for name, spec in plan.profile.generators.items()}
    profile = plan.profile.model_copy(update={"predictor": predictor, "generators": generators})
    tasks = {plan.task.task, plan.predictor_task.task}
    return replace(
        plan,
        predictor=predictor,
        profile=profile,
        methods=[replace(one, other_model=one.other_model and under_its_name(one.other_model)) for one in plan.methods],
        strategies={label: editor and at_revision(editor) for label, editor in plan.strategies.items()},
        training_rows={task: rows for task in tasks if (rows := suite.training_rows(task))},
        test_rows=suite.test_rows(run.task),
        twin_words=twin.model_dump() if twin else None,
    )


def _chosen_runs(suite: Suite, tasks: Sequence[str], given: Settings, for_a_file: bool) -> list[SuiteRun]:
    """Return the runs that `tasks` names, or all. Refuse a setting that the suite fixes."""
    runs = suite.runs_named(tasks)
    usual = _USUAL | {"metric": (Settings.metric, suite.metric), "unit": (Settings.unit,)}
    if len(units := {run.unit or suite.unit for run in runs}) == 1:
        usual["unit"] += (*units,)
    if given.methods and any(run.slow_methods for run in runs):
        usual["limit"] = (Settings.limit, suite.slow_limit)
    for name, value in vars(given).items():
        if name not in FREE and value not in usual.get(name, (getattr(Settings, name), [])):
            raise UserError(f"The suite '{suite.suite}' sets '{name}' itself. Leave that option out, or --suite.")
    if for_a_file and len(runs) > 1:
        raise UserError(f"A file of scores is for one run. Name it, as in --task {runs[0].name}.")
    return runs


def export_plan(suite: Suite, task: str | None, given: Settings) -> Plan:
    """Return the plan that predicts the examples of one run, with only the given methods and no strategy."""
    (run,) = _chosen_runs(suite, [task] if task else [], replace(given, fitness=True), for_a_file=True)
    plan = plan_of(suite, run, replace(given, methods=given.methods or [BASELINE]))
    return replace(plan, methods=plan.methods if given.methods else [], strategies={})


def missing_plans(suite: Suite, tasks: Sequence[str], given: Settings, output: Path) -> list[Plan]:
    """For what `output` lacks, and of the suite's own methods the board too. `tasks` may name some of the runs."""
    runs = _chosen_runs(suite, tasks, given, for_a_file=bool(given.attributions))
    stored = [*_readable(output), *(() if given.methods or given.attributions else _readable(BOARD / suite.suite))]
    if outdated := {run.name: pin for run in runs if (pin := suite.pins.get(run.name)) and pin.outdated}:
        warn(why_outdated(suite, outdated))
    plans = []
    for run in runs:
        plan = plan_of(suite, run, given)
        done = [one for one in stored if suite.run_of(one.summary) == run and not misfit(suite, one)]
        if has_unversioned_model(plan):
            done = [one for one in done if one.summary.submission]
        limits = {method.label: suite.limit_of(run, method.label, given.limit) for method in plan.methods}
        missing = [
            method
            for method in plan.methods
            if not any(_is_of(one, method) and _serves(suite, one.summary, limits[method.label]) for one in done)
        ]
        for limit in sorted({limits[method.label] for method in missing}, reverse=True):
            methods = [method for method in missing if limits[method.label] == limit]
            settings = replace(plan.settings, limit=limit)
            name = suite.pin_name(run, size=limit)
            check = partial(check_pins, suite, name) if name in suite.pins else None
            own = replace(plan, methods=methods, settings=settings, ood_methods=run.ood, check_pins=check)
            plans.append(with_oracle(suite, own))
        if not missing:
            note(f"Nothing is missing in {run.name}.")
    return plans


def _serves(suite: Suite, summary: Summary, size: int) -> bool:
    """A result on the whole sample makes one on the small sample needless, unless it is over the limit."""
    return summary.n == size or (summary.n > size and not cost_misfit(suite, summary))


def with_oracle(suite: Suite, plan: Plan) -> Plan:
    """Add the oracle control if the plan runs the baseline, whose results hold it for the whole board."""
    wanted = suite.oracle and any(method.label == BASELINE for method in plan.methods)
    return replace(plan, settings=replace(plan.settings, controls=[ORACLE])) if wanted else plan


def with_board(suite: Suite, output: Path, methods: Collection[str]) -> list[Result]:
    """Return the suite's results on the board, and those of `methods` in `output` that the board lacks."""
    board = list(_readable(BOARD / suite.suite))
    places = {(one.summary.method, run_name(one.summary)) for one in board}
    own = [one for one in _readable(output) if one.summary.method in methods and not misfit(suite, one)]
    new = [one for one in own if (one.summary.method, run_name(one.summary)) not in places]
    return [*board, *one_sample_each(suite, new)]


def _readable(folder: Path) -> Iterator[Result]:
    """A damaged result counts as missing."""
    for path in summaries_in(folder):
        with suppress(UserError):
            yield LazyResult(path)


def _is_of(result: Result, method: ChosenMethod) -> bool:
    """What is on the board stands. A user's own result must be of the method as it is now, and reusable."""
    summary = result.summary
    is_same = method.is_reusable and method.identity.items() <= summary.method_identity.items()
    return summary.method == method.label and bool(summary.submission or is_same)


def pinned_examples(pin: Pin, plan: Plan, count: int | None = None) -> list[Example]:
    """Return the pin's examples, or `count` random ones of them."""
    ids = set(random.sample(pin.ids, min(count or len(pin.ids), len(pin.ids))))
    if len(examples := [one for one in plan.test_split().examples if one.id in ids]) < len(ids):
        raise UserError(f"This copy of {plan.task.task} lacks some of the suite's examples. Use the hub's.")
    return examples


def twin_words(suite: Suite, run: SuiteRun) -> TwinWords:
    """Return the words that the run's twin changes on this machine."""
    from cfbench.run.runner import started

    with started([bare_plan(suite, run)]) as (started_run,):
        return TwinWords(**dict(zip(TwinWords.model_fields, started_run.models.predictor["twin"], strict=True)))


def run_afresh(plan: Plan, examples: Sequence[Example]) -> list[Result]:
    """Run with an empty cache, since stored work would only repeat itself. Trained models are found as usual."""
    from cfbench.run.pipeline import run_pipeline
    from cfbench.run.runner import started

    plan = replace(plan, settings=replace(plan.settings, fitness=False))
    with TemporaryDirectory() as folder, started([plan], Cache(Path(folder))) as runs:
        return [result for run in runs for result in run_pipeline(run, examples=examples)]


# Checking the pins before a run, so that nobody learns only from `cfbench submit` that the results don't fit

OTHER_DATA = "Use the copy of the data that the suite was pinned on, or run the task without --suite."
OTHER_SETUP = "Use the models and library versions that the suite was pinned with, or run the task without --suite."


def check_pins(suite: Suite, name: str, run: "Run", dry_run: bool) -> None:
    """Refuse a run that departs from the pin of this name. A dry run loads no model, so it checks only the data."""
    pin = suite.pins[name]
    if problem := _data_misfit(pin, run, dry_run):
        raise UserError(f"{name} would not fit the suite '{suite.suite}': {problem}. {OTHER_DATA}")
    if problem := _task_misfit(pin, run) or ("" if dry_run else _models_misfit(pin, run)):
        raise UserError(f"{name} would not fit the suite '{suite.suite}': {problem}. {OTHER_SETUP}")


def _data_misfit(pin: Pin, run: "Run", dry_run: bool) -> str:
    from cfbench.run.resources import PREDICTOR

    examples, ids, copy = run.test_split.examples, set(pin.ids), f"this copy of {run.plan.task.task}"
    pinned = [one for one in examples if one.id in ids]
    if lacking := ids - {one.id for one in pinned}:
        return f"{copy} gives a sample without {len(lacking)} of its {len(ids)} examples, such as {min(lacking)}"
    can_predict = not (dry_run or run.models.needs_training(PREDICTOR))
    if not pin.setup.by_statement and examples_digest(pinned) != pin.setup.examples:
        return f"{copy} has other labels for its examples"
    if pin.setup.by_statement and can_predict and not pin.outdated:
        note(f"Checking the model's {counted(len(pinned), 'answer')} against the suite's. The first time takes longer.")
        statements = (one.example for own in run.decisions(pinned) if isinstance(own, list) for one in own)
        if examples_digest(statements) != pin.setup.examples:
            return "the answers here have other statements"
    # The sample is the first examples that the predictor can take, so it must be unable to take any in between.
    end = examples.index(pinned[-1]) if len(ids) >= run.plan.limit else len(examples)
    if (between := [one for one in examples[:end] if one.id not in ids]) and can_predict:
        for example, answer in zip(between, run.decisions(between), strict=True):
            if not isinstance(answer, str):
                return f"{copy} gives a sample with the further example {example.id}"
    return ""


def _task_misfit(pin: Pin, run: "Run") -> str:
    task = run.plan.task
    own = {"task_version": task.metadata.version, "labels": task.labels, "decision": task.decision}
    changed = changed_keys(own, pin.setup.model_dump(include=set(own)))
    return changed and f"its set-up differs from the suite's in {changed}"


def _models_misfit(pin: Pin, run: "Run") -> str:
    """What cfbench itself has changed since the pin was made is left out. `missing_plans` reports that."""
    from cfbench.run.resources import PREDICTOR

    models = run.models

    def identity(label: str, pinned: dict[str, Any]) -> dict[str, Any]:
        if not models.needs_training(label):
            return models.predictor["identity"] if label == PREDICTOR else models.strategy_identity(label)
        # Until it is trained, only its recipe is known. The cache may hold it under another commit of the same files.
        revision = (pinned.get("trained") or {}).get("revision")
        return pinned | {"trained": models.training_jobs[label].stored_recipe | {"revision": revision}}

    predictor = pin.setup.predictor
    if pin.setup.versions["predictor"] == pin.setup.current_versions["predictor"]:
        on_sample = {key: value for key, value in predictor.items() if key == SAMPLE_ANSWERS}
        predictor = identity(PREDICTOR, predictor) | on_sample
    current = {label: one for label, one in pin.strategies.items() if is_current(one)}
    # A token strategy's identity follows from the predictor's.
    editors = {label: identity(label, one) for label, one in current.items() if run.plan.strategies.get(label)}
    return model_misfit(pin, predictor, editors, any_rows=bool(run.plan.training_rows))
