"""The commands that present stored results and load no model: report and leaderboard."""

import gc
import math
from pathlib import Path

import click

from cfbench.cli import options
from cfbench.core.console import note, warn
from cfbench.core.errors import UserError, unknown
from cfbench.core.selection import LEVELS
from cfbench.leaderboard.contents import make_groups, update_readme
from cfbench.leaderboard.rules import read_marks
from cfbench.leaderboard.site import write_site
from cfbench.reports.files import FORMATS, csv_table, text_files, write_report
from cfbench.reports.html import report_page
from cfbench.reports.sections import make_sections
from cfbench.reports.terminal import print_report
from cfbench.results.boards import NO_BOARDS, make_boards
from cfbench.results.files import read_results
from cfbench.results.findings import DEFAULT_DIFFERENCE, find_all
from cfbench.results.lazy import read_lazily
from cfbench.results.pairing import Unpaired, require_pairs


@click.command()
@click.argument("results", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "--format",
    "form",
    type=click.Choice([*FORMATS, "html"]),
    help="The report's format. html prints one page that recommends a method. "
    "[default: tables for the terminal; with --output, every format except html]",
)
@click.option(
    "--output", type=options.OUTPUT, help="Write the tables and figures into this folder instead of printing them."
)
@click.option("--table", help="The table that --format csv prints, such as agreement. [default: rankings]")
@click.option(
    "--all-pairs", is_flag=True, help="Compare each method with every other, not only with the next in the ranking."
)
@click.option(
    "--difference",
    type=click.FloatRange(0.01, LEVELS[-1] - LEVELS[0]),
    default=DEFAULT_DIFFERENCE,
    show_default=True,
    help="Estimate how many examples are needed to detect a difference of this many percentage points between methods.",
)
def report(
    results: tuple[Path, ...],
    form: str | None,
    output: Path | None,
    table: str | None,
    all_pairs: bool,
    difference: float,
) -> None:
    """Rank the methods in RESULTS, test whether their differences are significant, and show the validity checks.

    RESULTS are folders or summary files that 'cfbench evaluate' wrote; the default is ./results.

    \b
    Example:
      cfbench report results --output paper
    """
    if table and (form != "csv" or output):
        raise UserError("--table chooses the table that --format csv prints. Give that format, and leave out --output.")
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
        table = table or "rankings"
        if not findings.get(table):
            raise unknown("table", table, [name for name, rows in findings.items() if rows])
        click.echo(csv_table(findings[table]).encode(), nl=False)
    elif form:
        _, text = next(text_files(sections, findings, form))
        click.echo(text.encode(), nl=False)


@click.command()
@click.argument("results", nargs=-1, type=click.Path(path_type=Path))
@click.option("--output", type=options.OUTPUT, default="site", show_default=True, help="The folder for the site.")
@click.option(
    "--readme",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Also write the first overall ranking into this Markdown file, between its <!-- leaderboard --> and "
    "<!-- /leaderboard --> lines.",
)
def leaderboard(results: tuple[Path, ...], output: Path, readme: Path | None) -> None:
    """Build a static leaderboard site, in HTML and Markdown, from RESULTS.

    RESULTS are folders or summary files that 'cfbench evaluate' wrote; the default is ./results.

    \b
    Example:
      cfbench leaderboard results --output site
    """
    # Everything that is read stays in use until the end, so the garbage collector finds nothing to free. On a large
    # leaderboard its searches would take a tenth of the time.
    gc.disable()
    click.get_current_context().call_on_close(gc.enable)
    paths = results or [Path("results")]
    groups, marks = make_groups(read_lazily(paths)), read_marks(paths)
    write_site(groups, marks, output)
    if readme:
        update_readme(readme, groups[0], marks)
    note(f"Wrote {output / 'index.html'} and {output / 'README.md'}")
