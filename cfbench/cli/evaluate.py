"""cfbench evaluate"""

import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import click

from cfbench.analysis.boards import make_boards
from cfbench.cli import options
from cfbench.config.choices import split_names
from cfbench.console import duration, note, stdout
from cfbench.plan import Settings, evaluation_plan
from cfbench.reports.tables import LEGEND
from cfbench.reports.terminal import print_board
from cfbench.results.files import summary_path
from cfbench.results.schema import Result


def _seeds(_context: click.Context, _option: click.Parameter, value: str | None) -> list[int]:
    try:
        return list(dict.fromkeys(int(seed) for seed in value.split(","))) if value is not None else []
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a list of whole numbers, such as 0,1,2.") from None


@click.command()
@options.tasks
@options.limit
@options.output
@options.dry_run
@options.attribution
@click.option("--attributions", multiple=True, metavar="[NAME=]FILE", help="Scores that were computed elsewhere.")
@options.search
@click.option("--seeds", callback=_seeds, metavar="N,N…", help="A run for each of these, in place of --seed.")
@click.option("--ood", is_flag=True, help="Measure how many edits are out of distribution. Implies --all-levels.")
@click.option("--control", "controls", multiple=True, help="placebo, reversed, oracle, by commas, or all.")
@click.option("--aopc", is_flag=True, help="Measure comprehensiveness and sufficiency. Implies --all-levels.")
@click.option("--naopc", is_flag=True, help="Normalise those too, by a costly beam search. Implies --aopc.")
@click.option("--beams", type=click.IntRange(1, 100), default=Settings.beams, show_default=True, help="For --naopc.")
@click.option("--fitness/--no-fitness", default=True, help="Check each editor against a placebo. [default: yes]")
def evaluate(
    tasks: tuple[str, ...], output: Path, dry_run: bool, seeds: list[int], controls: tuple[str, ...], **chosen: Any
) -> None:
    """Score attribution methods on tasks, and write the results. Several profiles go by commas."""
    started = time.monotonic()
    settings = Settings(**chosen, controls=split_names(controls))
    if seeds and settings.seed not in (Settings.seed, *seeds):
        raise click.UsageError("Give --seed or --seeds, not both.")
    named = options.named_tasks(tasks, settings)
    profiles = [settings.profile] if Path(settings.profile).is_file() else split_names([settings.profile])
    runs = product(named, dict.fromkeys(profiles or [settings.profile]), seeds or [settings.seed])
    plans = [evaluation_plan(task, replace(settings, profile=profile, seed=seed)) for task, profile, seed in runs]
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
        note(f"Significance between methods, rank agreement, validity and figures: cfbench report {output}")
        note(f"Finished in {duration(time.monotonic() - started)}.")
