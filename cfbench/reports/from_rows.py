"""Cells from the rows of a finding."""

from collections.abc import Callable, Sequence

from cfbench.analysis.rows import Row
from cfbench.reports.cells import Cell, figure


def ranged(row: Row, name: str, form: str = ".1f", mark: str = "") -> Cell:
    return figure(row[name], form, (row[f"{name}_low"], row[f"{name}_high"]), mark)


def gain(row: Row) -> Cell:
    return ranged(row, "gain", "+.1f", "*" * bool(row["significant"]))


def pivot(rows: Sequence[Row], down: Sequence[str], across: str, cell: Callable[[Row], Cell]) -> list[dict[str, Cell]]:
    """A line for each value of the keys `down`, and a column for each value of `across`."""
    lines: dict[tuple[str, ...], dict[str, Cell]] = {}
    for row in rows:
        line = lines.setdefault(tuple(row[key] for key in down), {key: Cell(row[key]) for key in down})
        line[row[across]] = cell(row)
    return list(lines.values())
