"""cfbench report"""

import math
from pathlib import Path

import click

from cfbench.cli import options
from cfbench.core.console import note, warn
from cfbench.core.errors import UserError, unknown
from cfbench.core.selection import LEVELS
from cfbench.reports.files import FORMATS, csv_table, text_files, write_report
from cfbench.reports.html import report_page
from cfbench.reports.sections import make_sections
from cfbench.reports.terminal import print_report
from cfbench.results.boards import NO_BOARDS, make_boards
from cfbench.results.files import read_results
from cfbench.results.findings import DEFAULT_DIFFERENCE, find_all
from cfbench.results.pairing import Unpaired, require_pairs


@click.command()
@click.argument("results", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "--format",
    "form",
    type=click.Choice([*FORMATS, "html"]),
    help="html is the page that answers which method to use. [default: the terminal's; with --output, all but html]",
)
@click.option("--output", type=options.OUTPUT, help="Write files and figures into this folder instead of printing.")
@click.option("--table", help="Which table --format csv prints. [default: rankings]")
@click.option("--all-pairs", is_flag=True, help="Show each method against all others, not only the next.")
@click.option(
    "--difference",
    type=click.FloatRange(0.01, LEVELS[-1] - LEVELS[0]),
    default=DEFAULT_DIFFERENCE,
    show_default=True,
    help="Say how many examples would show a difference of so many points.",
)
def report(
    results: tuple[Path, ...],
    form: str | None,
    output: Path | None,
    table: str | None,
    all_pairs: bool,
    difference: float,
) -> None:
    """Rank, test and check RESULTS (folders or summary files; by default ./results)."""
    if table and (form != "csv" or output):
        raise UserError("--table picks what --format csv prints. Give that format, and no --output.")
    if math.isnan(difference):
        raise UserError("--difference must be a number of points, such as 2.")
    if output and output.suffix.lower() in (".md", ".tex", ".csv", ".json") and not output.is_dir():
        raise UserError(f"--output takes a folder. For one file, give --format and end the command with > {output}")
    boards = make_boards(read_results(results or [Path("results")]))
    if not boards:
        raise UserError(NO_BOARDS)
    require_pairs(boards)
    if form == "html":
        if output:
            raise UserError("--format html prints one page. Leave out --output, and end the command with > report.html")
        click.echo(report_page(boards).encode(), nl=False)
        return
    findings = find_all(boards, difference)
    sections = make_sections(boards, findings, all_pairs)
    if not (form or output):
        print_report(sections)
        return
    for row in findings["unpaired"]:
        warn(str(Unpaired(**row)))
    if output:
        options.check_output(output)
        files = write_report(output, boards, sections, findings, [form] if form else FORMATS)
        note(f"Wrote {len(files)} files into {output}")
    elif form == "csv":
        if not findings.get(table := table or "rankings"):
            raise unknown("table", table, [name for name, rows in findings.items() if rows])
        click.echo(csv_table(findings[table]).encode(), nl=False)
    elif form:
        click.echo(next(text_files(sections, findings, form))[1].encode(), nl=False)
