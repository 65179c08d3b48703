"""Evaluating a command's plans: check and estimate all of them first, then run each through the pipeline."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from cfbench.core.console import note
from cfbench.data.examples import describe_exclusions
from cfbench.results.schema import Result
from cfbench.run.budget import TimeBudget
from cfbench.run.estimates import print_estimate
from cfbench.run.pipeline import run_pipeline
from cfbench.run.plan import Plan
from cfbench.run.starting import Run, started


def evaluate_plans(
    plans: Sequence[Plan], output: Path | None, dry_run: bool = False, deadline: float | None = None
) -> Iterator[list[Result]]:
    """Yield each plan's results as it finishes. The plans share the time until a `deadline` evenly.

    Results that were written to `output` come without their texts and steps.
    """
    with started(plans) as runs:
        waiting: list[tuple[Run, Iterable[int]]] = []
        for number, run in enumerate(runs, start=1):
            if (split := run.test_split).excluded:
                note(f"Left out of {run.plan.task.task}: {describe_exclusions(split.excluded, split.places)}")
            run.models.check()
            sizes: Iterable[int] = ()
            if deadline is not None:
                budget = TimeBudget(run, deadline, len(runs), len(runs) - number)
                run, sizes = budget.run, budget.sizes()
            print_estimate(run, split.examples, dry_run, [earlier for earlier, _ in waiting])
            waiting.append((run, sizes))
        runs.clear()
        while waiting and not dry_run:
            run, sizes = waiting.pop(0)  # popped, so that its memory is freed
            task, profile = run.plan.task.task, run.plan.profile.profile
            note(f"Task {task}, profile {profile}: {run.test_split.usable:,} usable examples", "bold")
            yield run_pipeline(run, output, sizes=sizes)
