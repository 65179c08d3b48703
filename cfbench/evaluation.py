"""Evaluating plans on their tasks' samples, and writing down the results with where they came from."""

import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from cfbench import __version__
from cfbench.attribution.choosing import ChosenMethod
from cfbench.console import note
from cfbench.data.examples import Split, describe_exclusions, examples_digest, in_seeded_order, load_split
from cfbench.pipeline import Run
from cfbench.plan import Plan
from cfbench.predictors.predictions import report_quality
from cfbench.results.files import save_result
from cfbench.results.metrics import summary_figures
from cfbench.results.schema import Result, Setup, Summary

LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "datasets", "numpy")


def evaluate_plans(plans: Sequence[Plan], output: Path) -> Iterator[list[Path]]:
    """Yields the summary files of each plan as it finishes. All plans are checked before the first begins."""
    waiting = []
    for plan in plans:
        run = Run(plan)
        split = load_split(plan.task, plan.task.test_split, plan.settings.data_dir)
        run.check()
        waiting.append((run, split))
    while waiting:
        yield _evaluate(*waiting.pop(0), output)  # popped, so that its predictor can be freed


def _evaluate(run: Run, split: Split, output: Path) -> list[Path]:
    plan = run.plan
    note(f"Task {plan.task.task}, profile {plan.profile.profile}: {len(split.examples):,} usable examples", "bold")
    run.predict(in_seeded_order(split.examples, plan.settings.seed))
    excluded = split.excluded + run.excluded
    if excluded:
        note(f"Left out: {describe_exclusions(excluded)}")
    report_quality(run.predictions, plan.task.labels)
    run.attribute()
    paths: list[Path] = []
    for _ in run.search():  # saved after every strategy, so that an interrupted run keeps the finished ones
        paths = [save_result(output, _result(run, method, excluded)) for method in plan.methods]
    return paths


def _result(run: Run, method: ChosenMethod, excluded: Counter[str]) -> Result:
    plan, records = run.plan, run.records[method.label]
    setup = Setup(
        task_version=plan.task.metadata.version,
        labels=plan.task.labels,
        examples=examples_digest(prediction.example for prediction in run.predictions),
        unit=plan.settings.unit,
        seed=plan.settings.seed,
        method_seed=plan.method_seed,
        predictor=run.predictor.identity,
    )
    summary = Summary(
        task=plan.task.task,
        method=method.label,
        **summary_figures(records, plan.task.labels),
        excluded=excluded,
        cost=run.costs[method.label],
        setup=setup,
        method_identity=method.identity,
        strategies=run.strategy_identities,
        config={
            "task": plan.task.model_dump(mode="json"),
            "profile": plan.profile.model_dump(mode="json"),
            "predictor": plan.predictor.model_dump(mode="json"),
            "calibration_offsets": run.predictor.offsets.tolist(),
            "limit": plan.limit,
            "all_levels": plan.settings.all_levels,
            "batch_size": plan.settings.batch_size or "auto",
        },
        environment={
            "versions": {"cfbench": __version__, "python": platform.python_version()}
            | {name: version(name) for name in LIBRARIES},
            "hardware": run.hardware.describe() | {"system": platform.system()},
        },
    )
    return Result(summary, records)
