"""The example explorer's data: a board's texts in marked pieces, which a script puts on the page as text."""

from typing import Any

from cfbench.analysis.answer import deciding_ranking
from cfbench.analysis.boards import Board
from cfbench.console import printable
from cfbench.names import BASELINE
from cfbench.reports import marking
from cfbench.results.schema import Record

MOST_METHODS = 24
MOST_UNITS = 60_000  # of all methods and examples together: about a megabyte for each strategy


def explorer_data(board: Board) -> dict[str, Any] | None:
    """None where the results hold no texts."""
    ranking = deciding_ranking(board)
    names = [entry.method for entry in ranking.entries if ranking.results[entry.method].has_texts]
    if not (names := [name for place, name in enumerate(names) if place < MOST_METHODS - 1 or name == BASELINE]):
        return None
    records = {name: {record.id: record for record in ranking.results[name].records} for name in names}
    examples: list[dict[str, Any]] = []
    units = 0
    for id_, first in records[names[0]].items():
        if (units := units + len(names) * len(first.units)) > MOST_UNITS and examples:
            break
        examples.append(
            {
                "text": printable(" | ".join((first.fields or {}).values())),
                **first.model_dump(include={"id", "target", "foil", "gold"}),
                "methods": [_card(records[name][id_]) for name in names],
            }
        )
    shown = dict.fromkeys([*names[:3], *[BASELINE] * (BASELINE in names)])
    strategies = list(dict.fromkeys([ranking.strategy, *(one.strategy for one in board.rankings)]))
    return {"methods": names, "shown": list(shown), "strategies": strategies, "examples": examples}


def _card(record: Record) -> dict[str, Any]:
    heat = [[(printable(text), share and round(share, 2)) for text, share in own] for own in marking.heat(record)]
    edits = {
        strategy: [
            {
                "percent": step.percent,
                "margin": step.margin and float(f"{step.margin:.3g}"),
                "fields": [[(printable(text), kind) for text, kind in own] for own in marking.changes(record, step)],
            }
            for step in search.steps
            if step.percent <= (search.flipped_at or step.percent)
        ]
        for strategy, search in record.strategies.items()
    }
    return {"error": record.error, "heat": heat, "edits": edits}
