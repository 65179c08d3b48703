"""The commands that run the predictor on a sample: evaluate, export and detect.

Modules that need torch are imported inside the commands, so that --help and wrong input get a quick answer.
"""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cfbench.attribution.choosing import outside_methods
from cfbench.cli import options
from cfbench.cli.parsing import parse_numbers, read_settings
from cfbench.config.settings import Settings, parse_names, split_names
from cfbench.config.specs import MeasureSpec, MethodSpec, SearchSpec
from cfbench.core.console import duration, note, printable, stdout, warn
from cfbench.core.errors import UserError
from cfbench.core.files import ensure_writable
from cfbench.core.memory import importing_torch
from cfbench.core.text import example_id
from cfbench.infer.plans import (
    DEFAULT_DETECTION_METHODS,
    detection_plan,
    evaluation_plans,
    load_task,
    load_tasks,
    parse_budget,
)
from cfbench.leaderboard.contents import group_of, standing_of
from cfbench.leaderboard.rules import cost_misfit
from cfbench.leaderboard.running import export_plan, missing_plans, with_board
from cfbench.leaderboard.suites import BOARD, Suite, load_suite
from cfbench.measures.detection import SIZES, Protocol, detection_table
from cfbench.reports.rendering import print_table
from cfbench.reports.tables import legend
from cfbench.reports.terminal import print_answer, print_board, print_first_ranking
from cfbench.results.boards import make_boards
from cfbench.results.files import summary_path
from cfbench.results.schema import Result
from cfbench.run.plan import make_plan

FIRST_OPTIONS = (
    "--task",
    "--data",
    "--model",
    "--generate",
    "--method",
    "--limit",
    "--budget",
    "--profile",
    "--output",
    "--dry-run",
)


@options.command(*FIRST_OPTIONS)
@options.tasks
@click.option(
    "--budget", metavar="TIME", help="A time limit, such as 20m. The methods and the sample size are chosen to fit it."
)
@options.output
@options.dry_run
@options.attribution
@options.settings("limit", "attributions", "until_settled", SearchSpec, MeasureSpec)
@options.under(
    MethodSpec,
    "--seeds",
    callback=parse_numbers,
    metavar="N,N…",
    help="Run once for each seed, such as 0,1,2, in place of --seed.",
)
@options.suite(
    None,
    "Run a leaderboard suite, such as submission, for --method (by default, for the suite's own methods). Results "
    "that are already in --output are skipped.",
)
@click.option("--log_samples", is_flag=True, hidden=True, expose_value=False)  # from lm-eval; samples are always logged
def evaluate(
    tasks: tuple[str, ...],
    suite: str | None,
    output: Path,
    dry_run: bool,
    seeds: list[int],
    budget: str | None,
    **option_values: Any,
) -> None:
    """Score attribution methods on tasks, or on your own --data and --model, and write the results.

    Each method scores the words of each text, and an editor model replaces the top-scored ones. The further that lowers
    the model's margin (the drop), the more faithful the method. Random scores and blind baselines run beside it. A
    task's run then applies its profile's other strategies too, and shows their mask %. --profile also takes a
    comma-separated list, for one run with each.

    \b
    Examples:
      cfbench evaluate --task sst2 --profile quick --method attnlrp,erasure
      cfbench evaluate --data reviews.csv --model ./my-classifier --budget 20m
      cfbench evaluate --data qa.csv --model google/flan-t5-small --generate
    """
    start_time = time.monotonic()
    settings = read_settings(option_values)
    deadline = start_time + parse_budget(budget) if budget else None
    if seeds and settings.seed not in (Settings.seed, *seeds):
        raise click.UsageError("Give --seed or --seeds, not both.")
    if suite and (seeds or budget):
        raise click.UsageError("A suite sets the seed and the sample. Leave out --seeds and --budget.")
    if suite:
        plans = missing_plans(load_suite(suite), split_names(tasks), settings, output)
        if not plans:
            _print_standing(load_suite(suite), output, settings)
            return
    else:
        plans = evaluation_plans(tasks, settings, seeds, bool(budget), dry_run)
    if not dry_run:
        options.check_output(output)

    with importing_torch():
        from cfbench.run.evaluation import evaluate_plans

    def show_first(results: list[Result], strategies: list[str]) -> None:
        print_first_ranking(make_boards(results, strategies=strategies))
        folder, seconds = summary_path(output, results[0].summary).parent, time.monotonic() - start_time
        note(f"That took {duration(seconds)}, and is in {folder}. The other strategies follow; Ctrl-C skips them.")

    finished, boards = [], []  # the summary files of each plan, those with the largest sample first
    for results, plan in zip(evaluate_plans(plans, output, dry_run, deadline, show_first), plans, strict=False):
        for board in make_boards(results, strategies=plan.strategies):  # the files may hold other strategies too
            print_board(board)
            boards.append(board)
        summaries = sorted((result.summary for result in results), key=lambda summary: -summary.n)
        finished.append([summary_path(output, summary) for summary in summaries])
        note(f"Results are in {', '.join(dict.fromkeys(str(path.parent) for path in finished[-1]))}")
    if finished:
        stdout.print(legend(boards), style="dim")
        note(f"For significance tests, rank agreement, validity checks and figures, run: cfbench report {output}")
        note(f"Finished in {duration(time.monotonic() - start_time)}.")
    for summary_files in finished:
        _update_report(summary_files, recommends_a_method=bool(budget or settings.data))
    if suite and not dry_run and finished:
        _print_standing(load_suite(suite), output, settings)


def _print_standing(suite: Suite, output: Path, settings: Settings) -> None:
    """Say where the methods that the user named stand on the board, if the board is in this folder."""
    methods = [choice.label for choice in parse_names(settings.methods)]
    methods += [method.label for method in outside_methods(settings.attributions, ())]
    if not methods:
        return
    if not (BOARD / suite.suite).is_dir():
        note(f"There is no {BOARD / suite.suite} here. Run this in a checkout of cfbench to see the standing.")
        return
    results = with_board(suite, output, methods)
    group = group_of(make_boards(results, strategies=suite.strategies), suite)
    for standing in (one for one in group.standings if one.method in methods):
        click.echo("\n" + printable("\n".join(standing_of(standing.method, group))))
    for summary in (one.summary for one in results if one.summary.method in methods):
        if problem := cost_misfit(suite, summary):
            warn(f"This can't be submitted. {problem}")


def _update_report(summary_files: list[Path], recommends_a_method: bool) -> None:
    """Write report.html beside a plan's results and print its recommendation, or else only refresh an existing page."""
    from cfbench.reports.html import write_report_page

    page = summary_files[0].with_name("report.html")
    if recommends_a_method:
        board = write_report_page(page, summary_files)
        if len(board.summaries) > len(summary_files):
            note(f"The answer covers all {len(board.summaries)} methods that the folder has for this set-up.")
        note(f"The report, with heat maps and edits: {page}")
        print_answer(board)
    elif page.exists():
        write_report_page(page, summary_files)


@options.command("--task", "--data", "--model", "--limit", "--output")
@options.optional_task
@options.suite(None, "Write the examples of one run of this leaderboard suite. --task names the run, as in sst2/quick.")
@options.setting("limit")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to create: .jsonl, .json, .csv, .tsv, .parquet or .xlsx. [default: print JSON Lines]",
)
@options.attribution
@options.setting(
    "strategies",
    help="With --data, the strategies that you will evaluate with. They decide which rows are held out of the sample.",
)
def export(task_name: str | None, suite: str | None, output: Path | None, **option_values: Any) -> None:
    """Write the sampled examples to a file, for another tool to score.

    Each row has the text, the predicted label, option or answer (target) and any runner-up (foil). With --method, it
    also has that method's scores. 'cfbench evaluate --attributions' reads the scored file back.

    \b
    Example:
      cfbench export --task sst2 --profile quick --output sample.jsonl
    """
    settings = read_settings(option_values)
    if suite:
        plan = export_plan(load_suite(suite), task_name, settings)
    else:
        settings = replace(settings, recommends=bool(settings.data))
        plan = make_plan(load_task(task_name, settings), settings, with_defaults=False)
    if len(plan.methods) > 1:
        raise UserError("A file holds one method's scores. Name one with --method, or leave that option out.")
    if output and options.is_first_process():
        if output.exists():
            raise UserError(f"{output} exists, and may hold your scores. Give another --output, or remove it.")
        ensure_writable(output.parent, "Give another file with --output.")

    with importing_torch():
        from cfbench.attribution.score_files import write_export
        from cfbench.data.writing import FORMATS
        from cfbench.run.evaluation import exported_rows

    rows, total = exported_rows(plan)
    if not rows:  # only the first process gets the rows
        return
    written = len({example_id(row["id"]) for row in rows})
    message = f"Wrote {written:,} of {total:,} rows" + (
        f", as {len(rows):,} statements" if plan.task.statements else ""
    )
    if output:
        write_export(output, rows)
        message += f" to {output}"
        if output.suffix.lower() not in FORMATS:
            message += f" as JSON Lines, since its suffix is none of {', '.join(FORMATS)}"
    else:
        click.echo("\n".join(map(json.dumps, rows)))
    note(message + ("; --limit gives more." if plan.limit <= written < total and not suite else "."))


@options.command()
@options.tasks
@click.option(
    "--method",
    "methods",
    multiple=True,
    help="Comma-separated methods whose perturbed texts are tested, or 'all'. "
    f"[default: {', '.join(DEFAULT_DETECTION_METHODS)}; none if only --strategy is given]",
)
@click.option(
    "--generator",
    "generators",
    multiple=True,
    help="Comma-separated generators (the language models that fill in words for lime-lm, ime-ilm and ime-elm), such "
    "as mlm,cmlm, or 'all'. Those methods are tested with each.",
)
@click.option(
    "--strategy",
    "strategies",
    multiple=True,
    help="Comma-separated strategies whose edited texts are tested, such as prompted,mask, or 'all'.",
)
@click.option(
    "--limit", type=click.IntRange(min=20), default=2000, show_default=True, help="How many texts to sample per task."
)
@click.option(
    "--repeats",
    type=click.IntRange(1, 1000),
    default=5,
    show_default=True,
    help="How many times to split the texts and train a forest. The table shows the mean accuracy.",
)
@click.option(
    "--trees",
    type=click.Choice(SIZES),
    default=SIZES[-1],
    show_default=True,
    help="The number of trees in the largest forest to try.",
)
@options.output
@options.profile("quick")
@options.predictor
@click.option("--seed", default=0, show_default=True, help="The seed for sampling, perturbing and splitting the texts.")
@options.machine
def detect(
    tasks: tuple[str, ...], generators: tuple[str, ...], repeats: int, trees: int, output: Path, **option_values: Any
) -> None:
    """Measure how easily a method's or a strategy's perturbed texts are told from real ones.

    A random forest learns to tell them apart from the predictor's hidden states. An accuracy of 0.5 means that the
    perturbed texts look natural to the predictor.

    \b
    Example:
      cfbench detect --task sst2 --strategy all
    """
    if not split_names(tasks):
        raise UserError("No task was named. Give --task; 'cfbench ls tasks' lists them.")
    settings = read_settings(option_values)
    plans = [detection_plan(task, settings, split_names(generators)) for task in load_tasks(tasks, settings)]
    options.check_output(output)

    with importing_torch():
        from cfbench.run.detection import detect_plans

    results = []
    for result, path in detect_plans(plans, Protocol(repeats=repeats, most_trees=trees), output):
        results.append(result)
        note(f"Results are in {path}")
    if results:
        print_table(detection_table(results))
