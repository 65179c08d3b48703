"""The report as one self-contained HTML page without scripts, and fragments of it for notebooks."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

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

EXAMPLES_SHOWN, METHODS_SHOWN = 24, 4


@cache
def environment(*packages: str) -> Environment:
    """Return the Jinja environment for the reports' templates, and for those of any further packages."""
    jinja = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in ("cfbench.reports", *packages)]),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters |= {"printable": printable}
    jinja.globals |= {"band": cells.band, "heat": marking.heat, "changes": marking.changes, "legend": tables.LEGEND}
    return jinja


def report_page(boards: Sequence[Board]) -> str:
    return environment().get_template("report.html").render(sections=[_section(board) for board in boards])


def answer_fragment(board: Board) -> str:
    return environment().get_template("notebook.html").render(section=_section(board), record=None)


def explanation_fragment(method: str, record: Record) -> str:
    return environment().get_template("notebook.html").render(section=None, method=method, record=record)


def _section(board: Board) -> dict[str, Any]:
    """Return the template's values for one board."""
    recommendation, ranking = answer(board), deciding_ranking(board)
    leading = dict.fromkeys(filter(None, [recommendation.method, *(entry.method for entry in ranking.entries)]))
    shown = [name for name in leading if name != BASELINE][: METHODS_SHOWN - 1]
    if BASELINE in leading:
        shown.append(BASELINE)
    records = {name: {row.id: row for row in ranking.results[name].records if row.fields} for name in shown}
    # Show the first examples in the sample's seeded order, so that none is picked for its outcome.
    ids = [id_ for id_ in records[shown[0]] if all(id_ in by_id for by_id in records.values())][:EXAMPLES_SHOWN]
    overview = [tables.overview(board)] if len(board.rankings) > 1 else []
    return {
        "board": board,
        "answer": recommendation,
        "ranking": ranking,
        "scale": (LEVELS[0], LEVELS[-1]),
        "breakdown": breakdown_table(board, recommendation),
        "tables": [*overview, *tables.checks(board), tables.costs(board)],
        "examples": [{name: records[name][id_] for name in shown} for id_ in ids],
    }


def write_report_page(page: Path) -> Board:
    """Write the HTML report on all results in the page's folder, which holds one set-up, and return their board."""
    results = []
    for path in summaries_in(page.parent):
        try:
            results.append(read_result(path))
        except UserError as error:
            warn(f"{page.name} leaves out {path.name}. {error}")
    boards = make_boards(results)
    write_atomically(page, report_page(boards))
    return boards[0]
