"""How much room a task leaves between the blind baselines and the oracle: python -m benchmarks.room TASK ...

It never uses a suite's sample. The examples come from the training split, or else from the end of the seeded order.
"""

from pathlib import Path

import click
import numpy as np

from benchmarks.showing import print_table
from cfbench.cli import options
from cfbench.config.profile import NEUTRAL
from cfbench.config.settings import Settings
from cfbench.core.memory import reuse_freed_memory
from cfbench.data.examples import load_sample
from cfbench.infer.plans import load_task
from cfbench.results.schema import BASELINE, ORACLE
from cfbench.run.pipeline import run_pipeline
from cfbench.run.plan import evaluation_plan
from cfbench.run.runner import started

BLIND = ("overlap", "transfer")


@click.command()
@click.argument("tasks", nargs=-1, required=True)
@click.option("--limit", default=12, show_default=True)
@click.option("--method", "methods", multiple=True, help="A further method, to see whether it can use the room.")
@options.profile("quick")
@options.include_path
def main(
    tasks: tuple[str, ...], limit: int, methods: tuple[str, ...], profile: str, include_paths: tuple[Path, ...]
) -> None:
    reuse_freed_memory()
    shown = [*BLIND, *methods]
    settings = Settings(
        methods=[BASELINE, *shown],
        include_paths=include_paths,
        profile=profile,
        strategies=[NEUTRAL],
        metric="drop",
        controls=[ORACLE],
        limit=limit,
    )
    rows = []
    for name in tasks:
        task = load_task(name, settings)
        examples = load_sample(task, 0, limit).examples[-limit:]
        if task.training_split:
            examples = load_sample(task.model_copy(update={"test_split": task.training_split}), 0, limit).examples
        with started([evaluation_plan(task, settings)]) as (run,):
            results = {one.summary.method: one for one in run_pipeline(run, examples=examples[:limit])}
        floor, ceiling = (np.mean(results[BASELINE].drops(NEUTRAL, control)) for control in ("", ORACLE))
        shares = [(results[method].drops(NEUTRAL).mean() - floor) / (ceiling - floor) for method in shown]
        rows.append([name, f"{floor:.1f}", f"{ceiling:.1f}", *(f"{share:.0%}" for share in shares)])
        title = f"Drops on {limit} examples, and each method's share of the oracle's gain"
        print_table(title, ["task", BASELINE, ORACLE, *shown], rows)


if __name__ == "__main__":
    main()
