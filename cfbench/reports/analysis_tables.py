"""Tables that compare methods, strategies, seeds and scores. Each function yields none where it has no rows."""

from collections.abc import Callable, Iterator, Sequence

from cfbench.reports.cells import Cell, Table, band, figure, gain, of_columns, p_value, pivot, ranged
from cfbench.reports.tables import METRIC_NAMES
from cfbench.results.detection import Detection
from cfbench.results.rows import Finding
from cfbench.results.schema import BASELINE, RULE_THRESHOLD

DETECTION_LEGEND = (
    "A forest's test accuracy in telling perturbed texts from real ones, as mean ± standard deviation over the "
    "repeats. 0.5 is ideal. The reference row sets real texts against other real ones."
)


def between_methods(rows: list[Finding], all_pairs: bool) -> Iterator[Table]:
    lines = [
        {
            "strategy": Cell(row["strategy"]),
            "pair": Cell(f"{row['method']} vs {row['other']}"),
            "gain": gain(row),
            "p": p_value(row["p_value"]),
            "n": figure(row["examples_needed"], ",d"),
            f"n for {row['difference']:g}": figure(row["examples_for_difference"], ",d"),
        }
        for row in rows
        if all_pairs or row["neighbours"]
    ]
    if rows:
        note = (
            "p is corrected for all pairs of a strategy. n is the number of examples that gives an 80% chance of "
            f"finding this gain, or one of {rows[0]['difference']:g} points."
        )
        yield of_columns("Between methods" if all_pairs else "Each method against the next", lines, 2, [note])


def agreement(rows: list[Finding]) -> Iterator[Table]:
    if rows:
        fewest, most = (pick(row["undefined"] for row in rows) for pick in (min, max))
        note = (
            "Spearman's ρ between the methods' first-flip levels, averaged over the examples. It is undefined, and "
            f"left out, where all methods tie: {fewest} to {most} of {rows[0]['examples'] + rows[0]['undefined']}."
        )
        yield _matrix("Rank agreement", rows, lambda row: figure(row["rho"], ".2f"), note)


def agreement_difference(rows: list[Finding]) -> Iterator[Table]:
    def cell(row: Finding) -> Cell:
        return figure(
            row["rho"], "+.2f", mark="*" * (row["rho_low"] is not None and row["rho_low"] * row["rho_high"] > 0)
        )

    for setup in dict.fromkeys(row["minus_setup"] for row in rows):
        own = [row for row in rows if row["minus_setup"] == setup]
        title = f"Rank agreement, minus that of {own[0]['minus_predictor']} (set-up {setup})"
        yield _matrix(title, own, cell, "* The 95% interval leaves out 0. That is not corrected for the many cells.")


def _matrix(title: str, rows: list[Finding], cell: Callable[[Finding], Cell], note: str) -> Table:
    """The lower triangle."""
    lines = pivot(
        [row | {"strategy": row["other"], "other": row["strategy"]} for row in rows], ["strategy"], "other", cell
    )
    header = list(dict.fromkeys(name for line in lines for name in line))
    return Table(title, header, [[line.get(name, Cell("")) for name in header] for line in lines], notes=[note])


def seeds(rows: list[Finding]) -> Iterator[Table]:
    lines = [
        {
            "strategy": Cell(row["strategy"]),
            "method": Cell(row["method"]),
            "rank": band(row["rank"], row["worst_rank"]),
            "mask %": figure(row["mask_percent"])._replace(detail=f"± {row['deviation']:.1f}"),
            "gain": gain(row),
            "seeds": figure(row["seeds"], "d"),
            "texts": figure(row["examples"], "d"),
        }
        for row in rows
    ]
    note = "± is the standard deviation between the seeds. A text that several seeds drew counts once, with its mean."
    if rows:
        yield of_columns("All seeds together", lines, 2, [note])


def ground_truth(rows: list[Finding], checks: list[Finding]) -> Iterator[Table]:
    lines = [
        {
            "method": Cell(row["method"]),
            "precision at k": ranged(row, "precision", ".2f"),
            "mean rank": ranged(row, "mean_rank"),
        }
        for row in rows
    ]
    for check in checks:
        notes = [f"The predictor follows the rule on {check['followed']:.1f}% of {check['cases']} held-out texts."]
        if check["lone_ignored"] is not None:
            notes[0] += (
                f" One word of the pair alone leaves {check['lone_ignored']:.1f}% of its predictions as they were."
            )
        if not check["is_followed"]:
            notes.append(f"That is below {RULE_THRESHOLD}%: the planted words are not known to be the important ones.")
        yield of_columns("Ground truth", lines, notes=notes)


def validity(rows: list[Finding]) -> Iterator[Table]:
    lines = [
        {
            "strategy": Cell(row["strategy"]),
            "metric": Cell(METRIC_NAMES[row["metric"]]),
            "ρ prec.": figure(row["rho_precision"], ".2f"),
            "ρ rank": figure(row["rho_mean_rank"], ".2f"),
            "ρ all": figure(row["rho_with_copies"], ".2f"),
        }
        | {_copy_name(key): figure(value, ".0f") for key, value in row.items() if key.startswith("over_")}
        for row in rows
    ]
    notes = [
        "ρ: Spearman's, across methods, between the metric and precision at k or mean rank. It takes three methods. "
        "All: with precision, counting the true ranking and its noisy copies as methods too.",
        "Then the percent of examples in which the metric prefers the true ranking to a copy with noise σ, or to "
        f"{BASELINE}; ties count half. Overruled: the last, on the texts whose own label is not the planted one.",
    ]
    if rows:
        yield of_columns("Validity", lines, 2, notes)


def _copy_name(key: str) -> str:
    return key.removeprefix("over_").replace("noise_", "σ ").removeprefix(f"{BASELINE}_")


def detection_table(results: Sequence[Detection]) -> Table:
    columns = [{(row.kind, row.name): row for row in result.rows} for result in results]
    rows = []
    for key in dict.fromkeys(key for column in columns for key in column):
        found = (column.get(key) for column in columns)
        cells = [Cell(f"{row.mean:.3f}", f"± {row.deviation:.3f}") if row else Cell("–") for row in found]
        rows.append([Cell(key[1]), *cells])
    header = ["perturbation", *(f"{result.task} ({result.pairs:,} pairs)" for result in results)]
    return Table("Distribution detection", header, rows)
