"""cfbench evaluate"""

import time
from pathlib import Path
from typing import Any

import click

from cfbench.cli import options
from cfbench.config.choices import split_names
from cfbench.config.task import TaskIndex
from cfbench.console import duration, note, stdout
from cfbench.errors import UserError
from cfbench.plan import Settings, make_plan
from cfbench.reports.boards import make_boards
from cfbench.reports.tables import LEGEND
from cfbench.reports.terminal import print_board
from cfbench.results.files import summary_path
from cfbench.results.schema import Result
from cfbench.storage import ensure_writable


@click.command()
@click.option(
    "--task", "--tasks", "tasks", multiple=True, required=True, help="Tasks, groups or YAML files, by commas."
)
@click.option("--limit", type=click.IntRange(min=1), help="Examples for each task. [default: the profile's]")
@click.option(
    "--output", "--output_path", type=options.OUTPUT, default="results", show_default=True, help="Where results go."
)
@options.dry_run
@options.search
def evaluate(tasks: tuple[str, ...], output: Path, dry_run: bool, **chosen: Any) -> None:
    """Score attribution methods on tasks, and write the results."""
    started = time.monotonic()
    settings = Settings(**chosen)
    plans = [make_plan(task, settings) for task in TaskIndex(settings.include_paths).load(split_names(tasks))]
    if not plans:
        raise UserError("No task was named. 'cfbench ls tasks' lists them.")
    if not dry_run and options.is_first_process():
        ensure_writable(output, "Give another folder with --output.")

    from cfbench.evaluation import evaluate_plans

    results: list[Result] = []
    for results in evaluate_plans(plans, output, dry_run):
        for board in make_boards(results):
            print_board(board)
        note(f"Results are in {summary_path(output, results[0].summary).parent}")
    if results:
        stdout.print(LEGEND, style="dim")
        note(f"Finished in {duration(time.monotonic() - started)}.")
