"""Evaluating plans on their tasks' samples, and writing down the results with where they came from."""

import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cfbench import __version__
from cfbench.analysis.boards import Board, make_boards
from cfbench.attribution.choosing import ChosenMethod
from cfbench.attribution.outcome import total_cost
from cfbench.console import note, warn
from cfbench.data.examples import examples_digest, load_sample
from cfbench.data.pool import Split, describe_exclusions
from cfbench.digests import digest
from cfbench.errors import UserError
from cfbench.estimates.announcing import announce
from cfbench.execution.starting import started
from cfbench.pipeline import Run
from cfbench.plan import Plan
from cfbench.predictors.quality import report_quality
from cfbench.results.files import summaries_in
from cfbench.results.metrics import summary_figures
from cfbench.results.reading import read_result
from cfbench.results.saving import save_result
from cfbench.results.schema import About, Result, RuleCheck, Setup, Summary
from cfbench.results.skimming import outline
from cfbench.shortcuts.following import check_rule
from cfbench.storage import write_atomically

if TYPE_CHECKING:
    from cfbench.estimates.budget import Budget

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
                from cfbench.estimates.budget import Budget

                budget = Budget(run, split.examples, deadline, len(runs), len(runs) - number)
            waiting.append((run, split, announce(run, split.examples, dry_run, runs[: number - 1]), budget))
        runs.clear()
        while waiting and not dry_run:
            yield _evaluate(*waiting.pop(0), output)  # popped, so that its memory is freed


def _evaluate(
    run: Run, split: Split, unfinished: list[str], budget: "Budget | None", output: Path | None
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
    rule = check_rule(task.shortcut, split.examples, run.supply) if task.shortcut else None
    if not budget:
        run.attribute()
        run.search(unfinished)
    results = (_result(run, method, split.excluded + run.excluded, rule) for method in run.plan.methods)
    return [outline(save_result(output, result)) for result in results] if output else list(results)


def write_report(page: Path) -> Board:
    """Write the HTML report on every method in the page's folder, which is that of one set-up."""
    from cfbench.reports.page import report_page

    results = []
    for path in summaries_in(page.parent):
        try:
            results.append(read_result(path))
        except UserError as error:
            warn(f"{page.name} leaves out {path.name}. {error}")
    boards = make_boards(results)
    write_atomically(page, report_page(boards))
    return boards[0]


def setup_of(run: Run) -> Setup:
    plan, predictor = run.plan, run.roster.predictor["identity"]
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
        truncated=sum(one.encoded.fields != one.example.fields for one in run.predictions),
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
            "all_levels": plan.wants_all_levels(method),
            "batch_size": plan.settings.batch_size or "auto",
        },
        environment=environment(run),
    )
    return Result(summary, records)
