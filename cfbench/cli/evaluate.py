"""The commands that run the pipeline: evaluate, explain and export."""

import time
from pathlib import Path
from typing import Any

import click

from cfbench.cli import options
from cfbench.cli.options import read_settings
from cfbench.config.settings import Settings, split_names
from cfbench.core.console import duration, note, stdout
from cfbench.core.errors import UserError
from cfbench.core.files import ensure_writable
from cfbench.leaderboard.running import missing_plans
from cfbench.leaderboard.suites import load_suite
from cfbench.reports.tables import LEGEND
from cfbench.reports.terminal import print_answer, print_board, print_explanation
from cfbench.results.boards import make_boards
from cfbench.results.files import record_json, summary_path
from cfbench.run.explaining import explained
from cfbench.run.plan import make_plan
from cfbench.run.planning import evaluation_plans, one_task, seconds_of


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

    from cfbench.reports.html import write_report_page
    from cfbench.run.evaluation import evaluate_plans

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
            board = write_report_page(page)
            if len(board.summaries) > len(paths):
                note(f"The answer covers all {len(board.summaries)} methods that the folder has for this set-up.")
            print_answer(board)
            note(f"The report, with heat maps and edits: {page}")
        elif page.exists():
            write_report_page(page)


@click.command()
@options.task_if_any
@click.option("--text", "texts", multiple=True, required=True, help="The text. Give it twice for a pair.")
@click.option("--json", "as_json", is_flag=True, help="Print a samples row for each method instead.")
@options.attribution
@options.search
def explain(task_name: str | None, texts: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Show one text's attributions (by default gradnorm2's), and the edits that test them."""
    for method, record in explained(task_name, texts, read_settings(chosen)):
        if as_json:
            click.echo(record_json(record))
        else:
            stdout.print()
            print_explanation(method, record)


@click.command()
@options.task_if_any
@options.limit
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new .jsonl, .json, .csv, .tsv, .parquet or .xlsx file. [default: print JSON Lines]",
)
@options.attribution
@click.option(
    "--strategy", "strategies", multiple=True, help="With --data, the evaluation's: it decides the rows kept apart."
)
def export(task_name: str | None, output: Path | None, **chosen: Any) -> None:
    """Write the sample's texts, targets and foils, for a tool that scores them elsewhere.

    With --method the rows hold that method's scores. Either way, evaluate --attributions reads them back.
    """
    plan = make_plan(*one_task(task_name, read_settings(chosen)), with_defaults=False)
    if len(plan.methods) > 1:
        raise UserError("A file holds one method's scores. Name one with --method, or none.")
    if output and options.is_first_process():
        if output.exists():
            raise UserError(f"{output} exists, and may hold your scores. Give another --output, or remove it.")
        ensure_writable(output.parent, "Give another file with --output.")

    from cfbench.run.exporting import FORMATS, exported_rows, json_lines, write_rows

    rows, total = exported_rows(plan)
    if not rows:  # only the first process has them
        return
    message = f"Wrote {len(rows):,} of {total:,} rows"
    if output:
        write_rows(output, rows)
        message += f" to {output}"
        if output.suffix.lower() not in FORMATS:
            message += f" as JSON Lines, since its suffix is none of {', '.join(FORMATS)}"
    else:
        click.echo(json_lines(rows), nl=False)
    note(message + ("; --limit gives more." if plan.limit <= len(rows) < total else "."))
