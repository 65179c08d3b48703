"""The commands that take a new method or task to the leaderboard, in their order: new, validate, submit, review.

`rescore` keeps the leaderboard's entries when cfbench changes its edits.
"""

import shlex
from importlib import resources
from pathlib import Path
from string import Template

import click

from cfbench.attribution.registry import find_methods, is_name
from cfbench.cli import options
from cfbench.config.files import builtin_folder
from cfbench.config.settings import parse_names
from cfbench.config.task import TaskIndex
from cfbench.core.console import note, printable
from cfbench.core.errors import UserError, unknown
from cfbench.core.files import ensure_writable, write_atomically
from cfbench.data.text_files import read_json_lines
from cfbench.leaderboard import rescoring, reviewing, submitting
from cfbench.leaderboard.rules import ALL_SUITES, add_marks, check_suites, mark_of, require_untouched
from cfbench.leaderboard.suites import BOARD, DEFAULT_SUITE, MAIN_SUITE, load_suite
from cfbench.reports.rendering import markdown_text
from cfbench.reports.report import csv_table
from cfbench.run.validation import check_path

_SUITE_HELP = "The suite (the fixed set of runs that an entry needs): a name from 'cfbench ls suites', or a YAML file."
_board = click.option(
    "--board", type=options.OUTPUT, default=str(BOARD), show_default=True, help="The leaderboard's folder of results."
)


@click.group()
def new() -> None:
    """Create a working method or task file to start from.

    \b
    Example:
      cfbench new method my-method
    """


@new.command()
@click.argument("name")
@click.option("--output", type=options.OUTPUT, default="methods", show_default=True, help="The folder for the file.")
def method(name: str, output: Path) -> None:
    """Create a Python file with a method called NAME.

    \b
    Example:
      cfbench new method my-method
    """
    if not is_name(name):
        raise UserError(f"'{name}' can't name a method. Use letters, digits and hyphens, as in my-method.")
    if name in find_methods():
        raise UserError(f"There is a method '{name}' already. Choose another name.")
    path = output / f"{name.replace('-', '_').replace('.', '_')}.py"
    _write_template("method.py.txt", path, name)
    note(f"Wrote {path}. Edit it, and then:")
    note(f"  cfbench validate {shlex.quote(str(path))}")
    note(
        f"  cfbench evaluate --task sst2 --profile quick --limit 50 --include-path {shlex.quote(str(output))} "
        f"--method {name},erasure"
    )


@new.command()
@click.argument("name")
@click.option("--output", type=options.OUTPUT, default="tasks", show_default=True, help="The folder for the files.")
def task(name: str, output: Path) -> None:
    """Create a task called NAME, with a CSV of example rows.

    \b
    Example:
      cfbench new task my-task
    """
    if not is_name(name):
        raise UserError(f"'{name}' can't name a task. Use letters, digits and hyphens, as in my-task.")
    if name in TaskIndex().files:
        raise UserError(f"There is a task '{name}' already. Choose another name.")
    path, table = output / f"{name}.yaml", output / f"{name}.csv"
    _write_template("task.yaml.txt", path, name)
    if table.exists():
        note(f"Wrote {path}, which reads your {table}. Edit it, and then:")
    else:
        demo = read_json_lines(builtin_folder() / "demo" / "test.jsonl")
        write_atomically(table, csv_table([{"text": row["text"], "label": row["label"]} for _, row in demo]))
        note(f"Wrote {path}, and {table} with example reviews. Put your own rows there, edit the task, and then:")
    note(f"  cfbench validate {shlex.quote(str(path))}")
    note(
        f"  cfbench evaluate --task {shlex.quote(str(path))} --profile quick --method erasure "
        "--strategy neutral --limit 20"
    )


def _write_template(template: str, path: Path, name: str) -> None:
    """Write a template to a new file, with `name` in place of $name."""
    if path.exists():
        raise UserError(f"{path} exists. Choose another name, or another folder with --output.")
    ensure_writable(path.parent, "Give another folder with --output.")
    text = (resources.files("cfbench.cli") / "templates" / template).read_text("utf-8")
    write_atomically(path, Template(text).substitute(name=name))


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--method",
    "methods",
    multiple=True,
    help="Check or rerun only these comma-separated methods. Options follow a colon, as in my-method:samples=8.",
)
@options.suite(
    None,
    "Check that the results follow the rules of this leaderboard suite (a name or a YAML file). "
    f"With '{ALL_SUITES}', each result is checked against its own suite.",
)
@click.option(
    "--against",
    type=options.FOLDER,
    help="An earlier copy of the leaderboard's folder. Check that none of its files was changed or removed.",
)
@click.option(
    "--rerun",
    type=click.IntRange(min=1),
    help="Recompute this many random examples of each leaderboard result, and compare them with the stored ones.",
)
@click.option(
    "--mark", is_flag=True, help="For maintainers: mark the results that pass --rerun as repeated on the leaderboard."
)
@options.include_path
def validate(
    paths: tuple[Path, ...],
    methods: tuple[str, ...],
    suite: str | None,
    against: Path | None,
    rerun: int | None,
    mark: bool,
    include_paths: tuple[Path, ...],
) -> None:
    """Check the method, task, profile, score and result files in PATHS, which are files or folders.

    Methods are tried on tiny models. A result's figures are recomputed from its records.

    \b
    Example:
      cfbench validate methods/my_method.py
    """
    choices = parse_names(methods)
    if (against or mark) and not (len(paths) == 1 and paths[0].is_dir()):
        raise UserError("--against and --mark work on a whole leaderboard. Give its folder as the only path.")
    if mark and not rerun:
        raise UserError("--mark records which results were recomputed. Give --rerun N too.")
    if against:
        new_files = require_untouched(paths[0], against)
        click.echo(f"Nothing of {against} has changed, and {len(new_files)} files are new.")
    if suite or rerun:
        labels = {choice.label for choice in choices}
        _validate_entries(paths, suite or ALL_SUITES, labels, rerun, mark, include_paths)
        return
    for path in paths:
        for line in check_path(path, choices, include_paths):
            click.echo(printable(line))


def _validate_entries(
    paths: tuple[Path, ...],
    suite_name: str,
    labels: set[str],
    rerun: int | None,
    mark: bool,
    include_paths: tuple[Path, ...],
) -> None:
    """Check results against their suite's rules, and rerun those of the methods in `labels` (all, if it is empty)."""
    checked = check_suites(paths, suite_name)
    known = {result.summary.method for _, results in checked for result in results.values()}
    if missing := labels - known:
        raise unknown("entry", min(missing), known)
    for suite, results in checked:
        click.echo(f"{len(results)} results follow from their records, and are of the suite '{suite.suite}'.")
        if rerun:
            wanted = [result for result in results.values() if result.summary.method in labels or not labels]
            for result, count in reviewing.repeat(suite, wanted, rerun, include_paths):
                setup = f"{result.summary.task} with {result.summary.setup.predictor['name']}"
                click.echo(printable(f"{result.summary.method} repeats on {count} examples of {setup}."))
                if mark:
                    add_marks(paths[0], {mark_of(result): count})


@click.command()
@click.argument("results", nargs=-1, type=click.Path(path_type=Path))
@options.suite(DEFAULT_SUITE, _SUITE_HELP)
@click.option(
    "--method",
    "methods",
    multiple=True,
    help="Comma-separated methods to submit. [default: all in RESULTS that are not on the leaderboard yet]",
)
@click.option("--tuned-on", required=True, help="The data that the method was developed on, or 'nothing'.")
@_board
@click.option("--replace", is_flag=True, help="Overwrite your own entry, if it is not merged yet. Needs --method.")
@click.option(
    "--pin",
    is_flag=True,
    help="For maintainers: pin the suite's new runs to the models and examples of these results, so that later "
    "entries must use the same.",
)
def submit(
    results: tuple[Path, ...],
    suite: str,
    methods: tuple[str, ...],
    tuned_on: str,
    board: Path,
    replace: bool,
    pin: bool,
) -> None:
    """Copy RESULTS, without their texts, into the leaderboard's folder, ready for a pull request.

    RESULTS are what 'cfbench evaluate --suite' wrote; the default is ./results.

    \b
    Example:
      cfbench submit results --suite main --method my-method --tuned-on nothing
    """
    if not tuned_on.strip():
        raise UserError("--tuned-on is empty. Name the data that the method was developed on, or write 'nothing'.")
    if replace and not methods:
        raise UserError("--replace needs the name of your entry. Give --method.")
    labels = [choice.label for choice in parse_names(methods)]
    written = submitting.submit(
        load_suite(suite), results or [Path("results")], labels, tuned_on.strip(), board, pin, replace
    )
    for path in written:
        note(f"Wrote {path}")
    if written:
        note(f"Commit {board} with your method's file, and open a pull request. CONTRIBUTING.md has the details.")


@click.command()
@click.argument("change", type=options.FOLDER)
@click.option(
    "--base", type=options.FOLDER, required=True, help="A checkout of the branch that CHANGE is to be merged into."
)
@options.suite(None, f"{_SUITE_HELP} [default: those that CHANGE adds results to, or else {DEFAULT_SUITE}]")
def review(change: Path, base: Path, suite: str | None) -> None:
    """Run the leaderboard's pull request checks on the checkout CHANGE, and print the outcome as Markdown.

    The methods that CHANGE adds run in a separate process, but with your rights, so use it only on code that you trust.

    \b
    Example:
      cfbench review . --base ../cfbench-main
    """
    try:
        for paragraph in reviewing.review_change(change, base, suite):
            click.echo(f"{paragraph}\n")
    except UserError as error:
        click.echo(f"**Refused.** {markdown_text(str(error))}")
        raise


@click.command()
@options.suite(MAIN_SUITE, "The suite: a name from 'cfbench ls suites', or a YAML file.")
@click.option("--task", "tasks", multiple=True, help="Only this run, as in sst2/quick, or this task's runs.")
@_board
def rescore(suite: str, tasks: tuple[str, ...], board: Path) -> None:
    """For maintainers: score a suite's stored attributions again, after cfbench has changed a strategy's edits.

    It rewrites the results and the pins of each outdated run, and needs no method's code.

    \b
    Example:
      cfbench rescore --suite main --task sst2/quick
    """
    loaded = load_suite(suite)
    for line in rescoring.rescore(loaded, loaded.runs_named(tasks), board):
        note(line)
