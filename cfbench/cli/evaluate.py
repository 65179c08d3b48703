"""cfbench evaluate"""

import time
from pathlib import Path
from typing import Any

import click

from cfbench.cli import options
from cfbench.console import duration, note, stdout
from cfbench.plan import Settings, make_plan
from cfbench.reports.boards import make_boards
from cfbench.reports.tables import LEGEND
from cfbench.reports.terminal import print_board
from cfbench.results.files import summary_path
from cfbench.results.schema import Result


@click.command()
@options.tasks
@click.option("--limit", type=click.IntRange(min=1), help="Examples for each task. [default: the profile's]")
@options.output
@options.dry_run
@options.search
def evaluate(tasks: tuple[str, ...], output: Path, dry_run: bool, **chosen: Any) -> None:
    """Score attribution methods on tasks, and write the results."""
    started = time.monotonic()
    settings = Settings(**chosen)
    plans = [make_plan(task, settings) for task in options.named_tasks(tasks, settings)]
    if not dry_run:
        options.check_output(output)

    from cfbench.evaluation import evaluate_plans

    results: list[Result] = []
    for results in evaluate_plans(plans, output, dry_run):
        for board in make_boards(results):
            print_board(board)
        note(f"Results are in {summary_path(output, results[0].summary).parent}")
    if results:
        stdout.print(LEGEND, style="dim")
        note(f"Finished in {duration(time.monotonic() - started)}.")
