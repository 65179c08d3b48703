"""The answer as one HTML page that needs no other file and no script, and its parts for notebooks."""

from collections.abc import Sequence
from typing import Any

from cfbench.analysis.answer import answer, deciding_ranking
from cfbench.analysis.boards import Board
from cfbench.names import BASELINE
from cfbench.reports import tables
from cfbench.reports.answer_table import breakdown_table
from cfbench.reports.templating import environment
from cfbench.results.schema import LEVELS, Record

EXAMPLES_SHOWN, METHODS_SHOWN = 24, 4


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
