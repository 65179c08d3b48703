"""Tables that say whether a ranking can be believed. Each function yields none where nothing was measured."""

from collections.abc import Iterator
from statistics import fmean

from cfbench.analysis.rows import Row
from cfbench.names import BASELINE, ORACLE
from cfbench.reports.cells import ABSENT, Cell, Table, figure, of_columns, p_value
from cfbench.reports.from_rows import gain, pivot, ranged
from cfbench.results.classic import METRICS

DESTROYED = "The predictor is no working language model, so out-of-distribution rates mean nothing here"
METRIC_NAMES = {
    "mask_percent": "mask %",
    "flip_rate": "flip %",
    "comprehensiveness": "comp.",
    "sufficiency": "suff.",
    "normalised_comprehensiveness": "norm. comp.",
    "normalised_sufficiency": "norm. suff.",
    "margin_change": "margin",
}


def fitness(rows: list[Row]) -> Iterator[Table]:
    lines = [
        {
            "editor": Cell(row["strategy"]),
            "texts": figure(row["examples"], "d"),
            "flips to foil %": figure(row["toward_foil"]),
            "placebo %": figure(row["toward_target"]),
            "p": p_value(row["p_value"]),
            "changes nothing %": figure(row["changed_nothing"]),
            "out of distribution %": figure(row["out_of_distribution"] if row["ood_meaningful"] else None),
        }
        for row in rows
    ]
    notes = [
        "Half of a text's units, picked at random, are rewritten toward the foil and, as a placebo, the target. "
        "How often an editor changes nothing is counted over the methods' own edits."
    ]
    if weak := [row["strategy"] for row in rows if row["steers"] is False]:
        notes.append(
            f"Not shown to steer: {', '.join(weak)}. Its flips may come from any change at all. "
            "Use more examples, more guidance, longer training or other cues."
        )
    if unchecked := [row["strategy"] for row in rows if row["steers"] is None]:
        notes.append(f"Not checked against the placebo: {', '.join(unchecked)}. Evaluate without --no-fitness.")
    if any(row["ood_meaningful"] is False for row in rows):
        notes.append(f"{DESTROYED}.")
    elif any(row["steers"] is not None and row["ood_meaningful"] is None for row in rows):
        notes.append(
            "A classifier has no likelihoods: 'cfbench detect' measures how far out of distribution edits are."
        )
    if rows:
        yield of_columns("Editors' fitness", lines, notes=notes)


def controls(rows: list[Row]) -> Iterator[Table]:
    lines = [
        {
            "strategy": Cell(row["strategy"]),
            "control": Cell(row["control"] if row["control"] == ORACLE else f"{row['method']} {row['control']}"),
            "mask %": ranged(row, "mask_percent"),
            "flip %": figure(row["flip_rate"]),
            "gain": gain(row),
        }
        for row in rows
    ]
    note = f"Gain is the method's over its control, and the oracle's over {BASELINE}. The oracle is never ranked."
    if rows:
        yield of_columns("Controls", lines, 2, [note])


def out_of_distribution(rows: list[Row]) -> Iterator[Table]:
    if not rows:
        return
    first = rows[0]
    lines = pivot(rows, ["method"], "strategy", lambda row: figure(row["percent"] if row["meaningful"] else None))
    note = (
        f"Edits of all five levels above {first['threshold']:.2f} nats a token, the 99th percentile of the unedited "
        f"texts. Their median is {first['median_nll']:.2f}."
    )
    if not first["meaningful"]:
        yield Table("Out of distribution, %", [], [], notes=[f"{DESTROYED}: {first['median_nll']:.1f} nats a token."])
        return
    if len(lines) > 1:
        strategies = dict.fromkeys(row["strategy"] for row in rows)
        means = {name: fmean(row["percent"] for row in rows if row["strategy"] == name) for name in strategies}
        lines.append({"method": Cell("mean")} | {name: figure(mean) for name, mean in means.items()})
    yield of_columns("Out of distribution, %", lines, notes=[note])


def classic(rows: list[Row]) -> Iterator[Table]:
    named = [row | {"name": METRIC_NAMES[row["metric"]]} for row in rows]
    lines = pivot(named, ["strategy", "method"], "name", lambda row: figure(row["value"], ".3f"))
    order = ["strategy", "method", *map(METRIC_NAMES.__getitem__, METRICS)]
    note = (
        "Means over the five levels (AOPC). Higher comprehensiveness is better; lower sufficiency and a lower change "
        "of the margin are better. Normalised: 0 and 1 are an example's lowest and highest order."
    )
    if rows:
        lines = [{name: line.get(name, Cell(ABSENT)) for name in order} for line in lines]
        yield of_columns("Classic metrics", lines, 2, [note])
