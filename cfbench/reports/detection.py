"""The thesis's table: a row for each way of perturbing, and a column for each task."""

from collections.abc import Sequence

from cfbench.reports.cells import Cell, Table
from cfbench.results.detection import Detection

LEGEND = (
    "A forest's test accuracy in telling perturbed texts from real ones, as mean ± standard deviation over the "
    "repeats. 0.5 is ideal. The reference row sets real texts against other real ones."
)


def detection_table(results: Sequence[Detection]) -> Table:
    columns = [{(row.kind, row.name): row for row in result.rows} for result in results]
    rows = []
    for key in dict.fromkeys(key for column in columns for key in column):
        found = (column.get(key) for column in columns)
        cells = [Cell(f"{row.mean:.3f}", f"± {row.deviation:.3f}") if row else Cell("–") for row in found]
        rows.append([Cell(key[1]), *cells])
    header = ["perturbation", *(f"{result.task} ({result.pairs:,} pairs)" for result in results)]
    return Table("Distribution detection", header, rows)
