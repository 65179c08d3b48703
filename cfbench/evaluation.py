"""Evaluating plans on their tasks' samples, and writing down the results with where they came from."""

import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cfbench import __version__
from cfbench.attribution.choosing import ChosenMethod
from cfbench.attribution.outcome import total_cost
from cfbench.console import note
from cfbench.data.examples import Split, describe_exclusions, examples_digest, load_sample
from cfbench.estimates.announcing import announce
from cfbench.execution.starting import started
from cfbench.pipeline import Run
from cfbench.plan import Plan
from cfbench.predictors.predictions import report_quality
from cfbench.results.files import outline, save_result
from cfbench.results.metrics import summary_figures
from cfbench.results.schema import About, Result, RuleCheck, Setup, Summary
from cfbench.shortcuts.following import check_rule

LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "datasets", "numpy", "scikit-learn", "icu4py")


def evaluate_plans(plans: Sequence[Plan], output: Path, dry_run: bool = False) -> Iterator[list[Result]]:
    """Yields outlines of each plan's results as it finishes. All plans are checked before the first begins."""
    with started(plans) as runs:
        waiting = []
        for run in runs:
            split = load_sample(run.plan.task, run.plan.settings.seed, run.plan.settings.data_dir)
            waiting.append((run, split, announce(run, split.examples, dry_run)))
        runs.clear()
        while waiting and not dry_run:
            yield _evaluate(*waiting.pop(0), output)  # popped, so that its memory is freed


def _evaluate(run: Run, split: Split, unfinished: list[str], output: Path) -> list[Result]:
    plan = run.plan
    note(f"Task {plan.task.task}, profile {plan.profile.profile}: {len(split.examples):,} usable examples", "bold")
    run.predict(split.examples)
    excluded = split.excluded + run.excluded
    if excluded:
        note(f"Left out: {describe_exclusions(excluded)}")
    report_quality(run.predictions, plan.task.labels)
    rule = check_rule(plan.task.shortcut, split.examples, run.supply) if plan.task.shortcut else None
    run.attribute()
    run.search(unfinished)
    return [outline(save_result(output, _result(run, method, excluded, rule))) for method in plan.methods]


def setup_of(run: Run) -> Setup:
    plan = run.plan
    return Setup(
        task_version=plan.task.metadata.version,
        labels=plan.task.labels,
        examples=examples_digest(prediction.example for prediction in run.predictions),
        unit=plan.settings.unit,
        seed=plan.settings.seed,
        method_seed=plan.method_seed,
        predictor=run.roster.predictor["identity"],
    )


def environment(run: Run) -> dict[str, Any]:
    return {
        "versions": {"cfbench": __version__, "python": platform.python_version()}
        | {name: version(name) for name in LIBRARIES},
        "hardware": run.hardware.describe() | {"system": platform.system(), "processes": run.team.size},
    }


def _result(run: Run, method: ChosenMethod, excluded: Counter[str], rule: RuleCheck | None) -> Result:
    plan, records, attributions = run.plan, run.records(method), run.attributions_of(method)
    declared = method.method
    summary = Summary(
        task=plan.task.task,
        method=method.label,
        **summary_figures(records, plan.task.labels),
        excluded=excluded,
        cost=None if method.file else total_cost(attributions),
        about=About(description=declared.summary, citation=declared.citation, notice=declared.notice),
        replacements=sorted({name for one in attributions for name in one.replacements}),
        shortcut=rule,
        setup=setup_of(run),
        method_identity=run.roster.method_identity(method),
        strategies={label: run.strategy_identity(label) for label in records[0].strategies},
        config={
            "task": plan.task.model_dump(mode="json"),
            "profile": plan.profile.model_dump(mode="json"),
            "predictor": plan.predictor.model_dump(mode="json"),
            "calibration_offsets": run.roster.predictor["offsets"],
            "limit": plan.limit,
            "all_levels": plan.all_levels,
            "batch_size": plan.settings.batch_size or "auto",
        },
        environment=environment(run),
    )
    return Result(summary, records)
