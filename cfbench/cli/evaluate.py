"""cfbench evaluate"""

import time
from pathlib import Path
from typing import Any

import click

from cfbench.analysis.boards import make_boards
from cfbench.cli import options
from cfbench.cli.spellings import read_settings
from cfbench.config.choices import split_names
from cfbench.console import duration, note, stdout
from cfbench.planning import evaluation_plans, seconds_of
from cfbench.reports.tables import LEGEND
from cfbench.reports.terminal import print_answer, print_board
from cfbench.results.files import summary_path
from cfbench.settings import Settings
from cfbench.submissions.running import missing_plans
from cfbench.submissions.suites import load_suite


def _seeds(_context: click.Context, _option: click.Parameter, value: str | None) -> list[int]:
    try:
        return list(dict.fromkeys(int(seed) for seed in value.split(","))) if value is not None else []
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a list of whole numbers, such as 0,1,2.") from None


@click.command()
@options.tasks
@options.suite(None, "Run what is missing of a leaderboard's suite: for --method, or else for its own methods.")
@options.limit
@click.option("--budget", metavar="TIME", help="Such as 20m: picks the methods and the sample size to fit.")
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
@click.option("--log_samples", is_flag=True, hidden=True, expose_value=False)  # lm-eval's; samples are always written
def evaluate(
    tasks: tuple[str, ...],
    suite: str | None,
    output: Path,
    dry_run: bool,
    seeds: list[int],
    budget: str | None,
    **chosen: Any,
) -> None:
    """Score attribution methods on tasks, or on your own --data and --model, and write the results.

    Several profiles go by commas.
    """
    started = time.monotonic()
    settings, deadline = read_settings(chosen), started + seconds_of(budget) if budget else None
    if seeds and settings.seed not in (Settings.seed, *seeds):
        raise click.UsageError("Give --seed or --seeds, not both.")
    if suite and (seeds or budget):
        raise click.UsageError("A suite sets the seed and the sample. Leave out --seeds and --budget.")
    if not suite:
        plans = evaluation_plans(tasks, settings, seeds, bool(budget), dry_run)
    elif not (plans := missing_plans(load_suite(suite), split_names(tasks), settings, output)):
        return
    if not dry_run:
        options.check_output(output)

    from cfbench.evaluation import evaluate_plans, write_report

    finished = []
    for results in evaluate_plans(plans, output, dry_run, deadline):
        for board in make_boards(results):
            print_board(board)
        finished.append([summary_path(output, result.summary) for result in results])
        note(f"Results are in {finished[-1][0].parent}")
    if finished:
        stdout.print(LEGEND, style="dim")
        note(f"Significance between methods, rank agreement, validity and figures: cfbench report {output}")
        note(f"Finished in {duration(time.monotonic() - started)}.")
    for paths in finished:
        page = paths[0].with_name("report.html")
        if budget or settings.data:
            board = write_report(page)
            if len(board.summaries) > len(paths):
                note(f"The answer covers all {len(board.summaries)} methods that the folder has for this set-up.")
            print_answer(board)
            note(f"The report, with heat maps and edits: {page}")
        elif page.exists():
            write_report(page)
