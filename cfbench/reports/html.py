"""The report as one HTML page that needs no other file and no script, and its parts for notebooks."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, select_autoescape

from cfbench.core.console import printable, warn
from cfbench.core.errors import UserError
from cfbench.core.files import write_atomically
from cfbench.core.selection import LEVELS
from cfbench.reports import cells, marking, tables
from cfbench.reports.tables import breakdown_table
from cfbench.results.answer import answer
from cfbench.results.boards import Board, deciding_ranking, make_boards
from cfbench.results.files import read_result, summaries_in
from cfbench.results.schema import BASELINE, Record

if TYPE_CHECKING:
    pass

EXAMPLES_SHOWN, METHODS_SHOWN = 24, 4


@cache
def environment() -> Environment:
    found = Environment(
        loader=ChoiceLoader([PackageLoader("cfbench.reports"), PackageLoader("cfbench.leaderboard")]),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    found.filters |= {"printable": printable}
    found.globals |= {"band": cells.band, "heat": marking.heat, "changes": marking.changes, "legend": tables.LEGEND}
    return found


def report_page(boards: Sequence[Board]) -> str:
    return environment().get_template("report.html").render(sections=[_section(board) for board in boards])


def answer_fragment(board: Board) -> str:
    return environment().get_template("notebook.html").render(section=_section(board), record=None)


def explanation_fragment(method: str, record: Record) -> str:
    return environment().get_template("notebook.html").render(section=None, method=method, record=record)


def _section(board: Board) -> dict[str, Any]:
    found, ranking = answer(board), deciding_ranking(board)
    leading = dict.fromkeys(filter(None, [found.method, *(entry.method for entry in ranking.entries)]))
    shown = [name for name in leading if name != BASELINE][: METHODS_SHOWN - 1] + [BASELINE] * (BASELINE in leading)
    records = {name: {one.id: one for one in ranking.results[name].records if one.fields} for name in shown}
    # The sample's first, in its seeded order: none is picked for how it came out.
    ids = [id_ for id_ in records[shown[0]] if all(id_ in own for own in records.values())][:EXAMPLES_SHOWN]
    return {
        "board": board,
        "answer": found,
        "ranking": ranking,
        "scale": (LEVELS[0], LEVELS[-1]),
        "breakdown": breakdown_table(board, found),
        "tables": [*[tables.overview(board)] * (len(board.rankings) > 1), *tables.checks(board), tables.costs(board)],
        "examples": [{name: records[name][id_] for name in shown} for id_ in ids],
    }


def write_report_page(page: Path) -> Board:
    """Write the HTML report on every method in the page's folder, which is that of one set-up."""
    from cfbench.reports.html import report_page

    results = []
    for path in summaries_in(page.parent):
        try:
            results.append(read_result(path))
        except UserError as error:
            warn(f"{page.name} leaves out {path.name}. {error}")
    boards = make_boards(results)
    write_atomically(page, report_page(boards))
    return boards[0]
