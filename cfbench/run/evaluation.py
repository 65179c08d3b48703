"""Evaluating plans on their tasks' samples, and writing down the results with where they came from."""

import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cfbench import __version__
from cfbench.attribution.choosing import ChosenMethod
from cfbench.attribution.running import Attribution
from cfbench.core.console import note
from cfbench.core.digests import digest
from cfbench.data.examples import Split, describe_exclusions, examples_digest, load_sample
from cfbench.results.files import save_result
from cfbench.results.lazy import outline
from cfbench.results.metrics import summary_figures
from cfbench.results.schema import About, Cost, Result, RuleCheck, Setup, Summary
from cfbench.run.estimates import announce
from cfbench.run.pipeline import Run
from cfbench.run.plan import Plan
from cfbench.run.quality import check_rule, report_quality
from cfbench.run.starting import started

if TYPE_CHECKING:
    pass

LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "datasets", "numpy", "scikit-learn", "icu4py")


def evaluate_plans(
    plans: Sequence[Plan], output: Path | None, dry_run: bool = False, deadline: float | None = None
) -> Iterator[list[Result]]:
    """Yields each plan's results as it finishes. All plans are checked before the first begins.

    Results that were written to `output` come as outlines. The plans share the time until a `deadline` evenly.
    """
    with started(plans) as runs:
        waiting = []
        for number, run in enumerate(runs, start=1):
            split = load_sample(run.plan.task, run.plan.settings.seed, run.plan.limit, run.plan.settings.data_dir)
            if split.excluded:
                note(f"Left out of {run.plan.task.task}: {describe_exclusions(split.excluded, split.places)}")
            budget = None
            if deadline is not None:
                from cfbench.run.budget import TimeBudget

                budget = TimeBudget(run, split.examples, deadline, len(runs), len(runs) - number)
            waiting.append((run, split, announce(run, split.examples, dry_run, runs[: number - 1]), budget))
        runs.clear()
        while waiting and not dry_run:
            yield _evaluate(*waiting.pop(0), output)  # popped, so that its memory is freed


def _evaluate(
    run: Run, split: Split, unfinished: list[str], budget: "TimeBudget | None", output: Path | None
) -> list[Result]:
    task = run.plan.task
    note(f"Task {task.task}, profile {run.plan.profile.profile}: {split.usable:,} usable examples", "bold")
    for size in budget.rounds() if budget else ():
        note(f"The first {size} examples")
        run.narrow(run.plan.methods, size)
        run.predict(split.examples)
        run.attribute()
        run.search(list(run.plan.strategies))
    run.predict(split.examples)
    if run.excluded:
        note(f"Left out: {describe_exclusions(run.excluded)}")
    report_quality(run.predictions, task.labels)
    rule = check_rule(task.shortcut, split.examples, run.executor) if task.shortcut else None
    if not budget:
        run.attribute()
        run.search(unfinished)
    results = (_result(run, method, split.excluded + run.excluded, rule) for method in run.plan.methods)
    return [outline(save_result(output, result)) for result in results] if output else list(results)


def setup_of(run: Run) -> Setup:
    plan, predictor = run.plan, run.manager.predictor["identity"]
    if predictor["family"] == "function":
        # Rounded, so that a network behind the function may be batched differently in the next run.
        answers = sorted((one.example.id, one.target, round(one.probability, 3)) for one in run.predictions)
        predictor = predictor | {"answers": digest(answers)}
    return Setup(
        task_version=plan.task.metadata.version,
        labels=plan.task.labels,
        examples=examples_digest(prediction.example for prediction in run.predictions),
        unit=plan.settings.unit,
        seed=plan.settings.seed,
        method_seed=plan.method_seed,
        predictor=predictor,
    )


def environment(run: Run) -> dict[str, Any]:
    return {
        "versions": {"cfbench": __version__, "python": platform.python_version()}
        | {name: version(name) for name in LIBRARIES},
        "hardware": run.hardware.describe() | {"system": platform.system(), "processes": run.processes.size},
    }


def _result(run: Run, method: ChosenMethod, excluded: Counter[str], rule: RuleCheck | None) -> Result:
    plan, records, attributions = run.plan, run.records(method), run.attributions_of(method)
    declared = method.method
    summary = Summary(
        task=plan.task.task,
        method=method.label,
        **summary_figures(records, plan.task.labels),
        excluded=excluded,
        truncated=sum(one.encoded.fields != one.example.fields for one in run.predictions),
        cost=None if method.file else total_cost(attributions),
        about=About(description=declared.summary, citation=declared.citation, notice=declared.notice),
        replacements=sorted({name for one in attributions for name in one.replacements}),
        shortcut=rule,
        setup=setup_of(run),
        method_identity=run.manager.method_identity(method),
        strategies={label: run.strategy_identity(label) for label in records[0].strategies},
        config={
            "task": plan.task.model_dump(mode="json"),
            "profile": plan.profile.model_dump(mode="json"),
            "predictor": plan.predictor.model_dump(mode="json"),
            "calibration_offsets": run.manager.predictor["offsets"],
            "limit": plan.limit,
            "all_levels": plan.wants_all_levels(method),
            "batch_size": plan.settings.batch_size or "auto",
        },
        environment=environment(run),
    )
    return Result(summary, records)


def total_cost(attributions: Sequence[Attribution]) -> Cost:
    return Cost(
        forward_tokens=sum(one.forward_tokens for one in attributions),
        backward_tokens=sum(one.backward_tokens for one in attributions),
        generator_tokens=sum(one.generator_tokens for one in attributions),
        seconds=sum(one.seconds for one in attributions),
    )
