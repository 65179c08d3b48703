"""cfbench submit"""

from pathlib import Path

import click

from cfbench.cli import options
from cfbench.config.choices import parse_choices
from cfbench.console import note
from cfbench.errors import UserError
from cfbench.submissions import packing
from cfbench.submissions.suites import BOARD, load_suite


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
    labels = [choice.label for choice in parse_choices(methods)]
    written = packing.submit(
        load_suite(suite), results or [Path("results")], labels, tuned_on.strip(), board, pin, replace
    )
    for path in written:
        note(f"Wrote {path}")
    if written:
        note(f"Commit {board} with your method's file, and open a pull request. CONTRIBUTING.md has the rest.")
