"""The answer's breakdown as a table."""

from itertools import groupby

from cfbench.analysis.answer import Answer, breakdown
from cfbench.analysis.boards import Board
from cfbench.names import BASELINE
from cfbench.reports.cells import Cell, Table, figure, of_columns


def breakdown_table(board: Board, found: Answer) -> Table:
    method, lines = found.method or found.best, []
    for (by, group), rows in groupby(breakdown(board), lambda row: (row["by"], row["group"])):
        own = {row["method"]: row for row in rows}
        lowest = min(own.values(), key=lambda row: row["mask_percent"])
        line = {"by": Cell(by), "group": Cell(group), "examples": figure(lowest["examples"], "d")}
        line |= {f"{name} %": figure(own[name]["mask_percent"]) for name in (method, BASELINE) if name in own}
        if row := own.get(method):
            line["gain"] = figure(row["gain"], "+.1f", (row["gain_low"], row["gain_high"]))
        lines.append(line | {"lowest": Cell(lowest["method"], f"({lowest['mask_percent']:.1f})")})
    note = "Mask % by predicted class, by length, and by whether the prediction was right. Small groups are noisy."
    return of_columns("Breakdown", lines, 2, [note])
