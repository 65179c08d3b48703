"""Printing boards, reports and explanations in the terminal. No string from a result is read as markup."""

from collections.abc import Sequence

from rich.table import Table as RichTable
from rich.text import Text

from cfbench.core.console import printable, stdout
from cfbench.reports import marking, tables
from cfbench.reports.cells import Table, print_table
from cfbench.reports.sections import Section, report_legend
from cfbench.reports.tables import breakdown_table
from cfbench.results.answer import answer
from cfbench.results.boards import Board
from cfbench.results.schema import Record, Step
from cfbench.results.scores import level_name

FOR_TARGET, FOR_FOIL = (255, 140, 0), (60, 140, 255)  # orange and blue are distinct for colour-blind readers
TOP_UNITS = 5


def print_board(board: Board) -> None:
    contents = [tables.details(board), *tables.checks(board), tables.costs(board)]
    _print_section(board.title, board.caption, contents)


def print_answer(board: Board) -> None:
    recommendation = answer(board)
    _print_section(f"Which explainer? {board.title}", board.caption, [breakdown_table(board, recommendation)])
    stdout.print()
    stdout.print(Text.assemble((printable(recommendation.headline), "bold"), " ", printable(recommendation.reasons)))
    for caution in recommendation.cautions:
        stdout.print(printable(caution), style="yellow")


def print_report(sections: Sequence[Section]) -> None:
    for section in sections:
        _print_section(section.title, section.caption, section.tables)
    stdout.print()
    stdout.print(report_legend(sections), style="dim")


def _print_section(title: str, caption: str, contents: Sequence[Table]) -> None:
    stdout.print()
    stdout.print(printable(title), style="bold")
    stdout.print(printable(caption))
    for table in contents:
        stdout.print()
        stdout.print(printable(table.title), style="underline")
        print_table(table)


def print_explanation(method: str, record: Record, top_k: bool = False) -> None:
    heading = f"{method}: {record.target} rather than {record.foil}, margin {record.margin:.2f}"
    stdout.print(printable(heading), style="bold")
    if record.scores is None:
        stdout.print(printable(f"The method failed: {record.error}"))
        return
    fields = record.fields or {}
    for pieces in marking.heat(record):
        stdout.print(_heat_map(pieces))
    top = sorted(zip(record.scores, record.units, strict=True), key=lambda pair: -pair[0])[:TOP_UNITS]
    listed = ", ".join(f"{fields[unit.field][unit.start : unit.end]} {score:.3g}" for score, unit in top)
    stdout.print(printable(f"Highest scores: {listed}"), style="dim")
    for strategy, search in record.strategies.items():
        outcome = f"flipped at {level_name(search.flipped_at, top_k)}" if search.flipped_at else "never flipped"
        stdout.print()
        stdout.print(Text.assemble((printable(strategy), "bold"), f": {outcome}"))
        grid = RichTable.grid(padding=(0, 2))
        grid.add_column(justify="right")
        grid.add_column(justify="right")
        grid.add_column(overflow="fold")
        for step in search.steps:
            margin = Text("none" if step.margin is None else f"{step.margin:+.2f}", "green" if step.flipped else "")
            grid.add_row(f"  {level_name(step.percent, top_k)}", margin, _edit(record, step))
        stdout.print(grid)


def _heat_map(pieces: list[tuple[str, float | None]]) -> Text:
    shown = Text()
    for text, share in pieces:
        colour = FOR_TARGET if (share or 0) > 0 else FOR_FOIL
        shade = ",".join(str(round(255 - (255 - part) * abs(share or 0))) for part in colour)
        shown.append(printable(text), "" if share is None else f"black on rgb({shade})")
    return shown


def _edit(record: Record, step: Step) -> Text:
    """Return the edited text with its new words highlighted, or the original with the selected units in brackets."""
    lines = []
    for pieces in marking.changes(record, step):
        shown = [
            (f"⟦{text}⟧" if change == "hidden" else text, change) for text, change in pieces if change != "removed"
        ]
        styled = [(printable(text), "" if change == "kept" else "bold magenta") for text, change in shown]
        lines.append(Text.assemble(*styled))
    return Text("\n").join(lines)
