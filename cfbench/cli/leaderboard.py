"""The leaderboard's commands: leaderboard, submit and review."""

import gc
from pathlib import Path

import click

from cfbench.cli import options
from cfbench.config.settings import Settings, parse_names
from cfbench.core.console import note
from cfbench.core.errors import UserError
from cfbench.leaderboard import reviewing, submitting
from cfbench.leaderboard.contents import make_groups, update_readme
from cfbench.leaderboard.rules import read_marks
from cfbench.leaderboard.site import write_site
from cfbench.leaderboard.suites import BOARD, load_suite
from cfbench.reports.markdown import markdown_text
from cfbench.results.lazy import read_lazily


@click.command()
@click.argument("results", nargs=-1, type=click.Path(path_type=Path))
@click.option("--output", type=options.OUTPUT, default="site", show_default=True, help="Where the pages go.")
@click.option(
    "--readme",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Also put the first overall table into this file, between its <!-- leaderboard --> marks.",
)
def leaderboard(results: tuple[Path, ...], output: Path, readme: Path | None) -> None:
    """Turn RESULTS (folders or summary files; by default ./results) into a static site, with Markdown beside it."""
    # All that is read stays until the end, and looking through it for garbage takes a tenth of a large board's time.
    gc.disable()
    click.get_current_context().call_on_close(gc.enable)
    paths = results or [Path("results")]
    groups, marks = make_groups(read_lazily(paths)), read_marks(paths)
    write_site(groups, marks, output)
    if readme:
        update_readme(readme, groups[0], marks)
    note(f"Wrote {output / 'index.html'} and {output / 'README.md'}")


@click.command()
@click.argument("results", nargs=-1, type=click.Path(path_type=Path))
@options.suite("submission")
@click.option("--method", "methods", multiple=True, help="By commas. [default: all that the board lacks]")
@click.option("--tuned-on", required=True, help="The data that the method was developed on, or 'nothing'.")
@click.option("--board", type=options.OUTPUT, default=str(BOARD), show_default=True, help="Where the files go.")
@click.option("--replace", is_flag=True, help="Renew your own entry, before it is merged.")
@click.option("--pin", is_flag=True, help="For maintainers: pin a suite's new runs to these results.")
def submit(
    results: tuple[Path, ...],
    suite: str,
    methods: tuple[str, ...],
    tuned_on: str,
    board: Path,
    replace: bool,
    pin: bool,
) -> None:
    """Put a suite's RESULTS (by default ./results) on the board, without their texts, for a pull request."""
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
        note(f"Commit {board} with your method's file, and open a pull request. CONTRIBUTING.md has the rest.")


@click.command()
@click.argument("change", type=options.FOLDER)
@click.option("--base", type=options.FOLDER, required=True, help="A checkout of the branch that it is to join.")
@options.suite("submission")
def review(change: Path, base: Path, suite: str) -> None:
    """Check the checkout CHANGE as a pull request is checked, and print the outcome as Markdown.

    This runs the code of its new methods.
    """
    try:
        for paragraph in reviewing.review_change(change, base, suite, Settings()):
            click.echo(f"{paragraph}\n")
    except UserError as error:
        click.echo(f"**Refused.** {markdown_text(str(error))}")
        raise
