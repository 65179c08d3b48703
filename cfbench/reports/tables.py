"""The tables of one board, which reports, the site and `cfbench evaluate` share, and the table of `cfbench detect`.

A function that takes rows from results/findings.py yields no table if there are no rows.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean

from cfbench.core.selection import LEVELS
from cfbench.reports.cells import ABSENT, Cell, Table, band, figure, gain, of_columns, p_value, pivot, ranged
from cfbench.results import findings
from cfbench.results.answer import Answer, breakdown
from cfbench.results.boards import Board, RankedMethod, Ranking
from cfbench.results.comparisons import comparison_columns
from cfbench.results.detection import Detection
from cfbench.results.metrics import METRICS
from cfbench.results.schema import BASELINE, ORACLE, Cost, Finding

LEGEND = (
    "Mask % is the mean share of a text's units that had to be replaced to flip the prediction: lower is more "
    f"faithful. An example that never flips counts as {LEVELS[-1]}%. Gain is {BASELINE}'s mask % minus the method's. "
    "Brackets show 95% confidence intervals over the examples. A * means p < 0.05 in a paired permutation test with "
    "Holm's correction. A rank such as 1–3 means that the method could be anywhere from first to third."
)
DETECTION_LEGEND = (
    "Each figure is a random forest's test accuracy in telling perturbed texts from real ones, as mean ± standard "
    "deviation over the repeats. 0.5 is ideal. The reference row compares real texts with other real texts."
)
OWN_PERTURBATION = "† The method itself uses this perturbation, which favours it."
UNINFORMATIVE = f"‡ Uninformative: on these examples, not even the oracle beats {BASELINE} significantly."
DESTROYED = "The predictor is not a working language model, so out-of-distribution rates mean nothing here"
METRIC_NAMES = {"mask_percent": "mask %", "flip_rate": "flip %"} | {
    name: metric.heading for name, metric in METRICS.items()
}


def overview(board: Board) -> Table:
    """Return the mask % of every method under every strategy."""
    rows = []
    for summary in board.summaries:
        cells = [_overview_cell(ranking, summary.method) for ranking in board.rankings]
        rows.append([Cell(summary.method), *cells])
    notes = ["Bold: no method is significantly better.", *_footnotes(board)]
    return Table("Mask % by strategy", ["method", *map(_title, board.rankings)], rows, notes=notes)


def _overview_cell(ranking: Ranking, method: str) -> Cell:
    if not (entry := ranking.entry(method)):
        return Cell(ABSENT)
    return figure(entry.figures.mask_percent, mark=_dagger(entry))._replace(best=_leads(ranking, entry))


def details(board: Board) -> Table:
    """Return every strategy's ranking, one below the other."""
    rows = [_details(ranking, entry) for ranking in board.rankings for entry in ranking.entries]
    notes = _footnotes(board)
    if doubts := ", ".join(ranking.title for ranking in board.rankings if _is_in_doubt(ranking)):
        notes.append(f"No method beats {BASELINE} under {doubts}. --control oracle shows whether any could.")
    return of_columns("Rankings", rows, 2, notes)


def _details(ranking: Ranking, entry: RankedMethod) -> dict[str, Cell]:
    figures, versus, leads = entry.figures, entry.against_baseline, _leads(ranking, entry)
    return {
        "strategy": Cell(_title(ranking)),
        "method": Cell(entry.method + _dagger(entry), best=leads),
        "rank": band(entry.rank, entry.worst_rank) if len(ranking.entries) > 1 else Cell(""),
        "mask %": figure(figures.mask_percent, interval=figures.mask_percent_ci)._replace(best=leads),
        "flip %": figure(figures.flip_rate),
        "gain": gain(comparison_columns(versus)) if versus else Cell(""),
        "changed other text %": figure(figures.changed_other_text or None),
        "unscored edits": figure(figures.unscored_steps or None, "d"),
    }


def costs(board: Board) -> Table:
    """Return each method's mean cost per example, and its failures."""
    rows = [
        {"method": Cell(run.method), **_cost(run.cost, run.n), "failures": Cell(f"{run.failures} of {run.n}")}
        for run in sorted(board.summaries, key=lambda run: run.cost is None)
    ]
    notes = [f"{run.method}: {run.about.notice}" for run in board.summaries if run.about.notice]
    notes += [f"{run.method} was computed elsewhere, at an unknown cost." for run in board.summaries if not run.cost]
    return of_columns("Cost per example", rows, notes=notes)


def _cost(cost: Cost | None, examples: int) -> dict[str, Cell]:
    if cost is None:
        return {}
    return {
        "tokens forward": figure(cost.forward_tokens / examples, ",.0f"),
        "tokens backward": figure(cost.backward_tokens / examples, ",.0f"),
        "generator tokens": figure(cost.generator_tokens / examples or None, ",.0f"),
        "seconds": figure(cost.seconds / examples, ".2f"),
    }


def checks(board: Board, with_classic: bool = True) -> list[Table]:
    """Return the tables that accompany a ranking: the editors' fitness, and any controls and other metrics."""
    return [
        *fitness(findings.of_rankings(board, findings.fitness)),
        *controls(findings.of_rankings(board, findings.controls)),
        *out_of_distribution(findings.of_rankings(board, findings.out_of_distribution)),
        *classic(findings.of_rankings(board, findings.classic) if with_classic else []),
    ]


def _title(ranking: Ranking) -> str:
    return f"{ranking.title}‡" if ranking.uninformative else ranking.title


def _dagger(entry: RankedMethod) -> str:
    return "†" if entry.is_own_perturbation else ""


def _footnotes(board: Board) -> list[str]:
    notes = []
    if any(entry.is_own_perturbation for ranking in board.rankings for entry in ranking.entries):
        notes.append(OWN_PERTURBATION)
    if any(ranking.uninformative for ranking in board.rankings):
        notes.append(UNINFORMATIVE)
    return notes


def _is_in_doubt(ranking: Ranking) -> bool:
    """Return whether no method beats the baseline, and the oracle was not run to show whether any could."""
    gains = [entry.against_baseline for entry in ranking.entries if entry.against_baseline]
    return bool(gains) and ranking.uninformative is None and not any(comparison.is_better for comparison in gains)


def _leads(ranking: Ranking, entry: RankedMethod) -> bool:
    """Return whether the method shares the first rank, in a ranking where some method does not."""
    return entry.rank == 1 and any(other.rank > 1 for other in reversed(ranking.entries))


def fitness(rows: list[Finding]) -> Iterator[Table]:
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
        "The editor rewrites a random half of each text's units toward the foil (the runner-up label) and, as a "
        "placebo, toward the predicted label. How often it changes nothing is counted over the methods' own edits."
    ]
    if weak := [row["strategy"] for row in rows if row["steers"] is False]:
        notes.append(
            f"Not shown to steer: {', '.join(weak)}. Any other change might flip as many predictions. "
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


def controls(rows: list[Finding]) -> Iterator[Table]:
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
    note = (
        f"Gain is the control's mask % minus the method's. For the oracle, it is {BASELINE}'s mask % minus the "
        "oracle's. The oracle is never ranked."
    )
    if rows:
        yield of_columns("Controls", lines, 2, [note])


def out_of_distribution(rows: list[Finding]) -> Iterator[Table]:
    if not rows:
        return
    first = rows[0]
    lines = pivot(rows, ["method"], "strategy", lambda row: figure(row["percent"] if row["meaningful"] else None))
    note = (
        "The percent of edited texts, at all five levels, whose negative log-likelihood is above "
        f"{first['threshold']:.2f} nats per token. That is the 99th percentile of the unedited texts, whose median "
        f"is {first['median_nll']:.2f}."
    )
    if not first["meaningful"]:
        yield Table("Out of distribution, %", [], [], notes=[f"{DESTROYED}: {first['median_nll']:.1f} nats per token."])
        return
    if len(lines) > 1:
        strategies = dict.fromkeys(row["strategy"] for row in rows)
        means = {name: fmean(row["percent"] for row in rows if row["strategy"] == name) for name in strategies}
        lines.append({"method": Cell("mean")} | {name: figure(mean) for name, mean in means.items()})
    yield of_columns("Out of distribution, %", lines, notes=[note])


def classic(rows: list[Finding]) -> Iterator[Table]:
    named = [row | {"name": METRIC_NAMES[row["metric"]]} for row in rows]
    lines = pivot(named, ["strategy", "method"], "name", lambda row: figure(row["value"], ".3f"))
    order = ["strategy", "method", *map(METRIC_NAMES.__getitem__, METRICS)]
    note = (
        "Each figure is a mean over the five levels (AOPC). Higher is better for comprehensiveness, and lower for "
        "sufficiency and the change in margin. Normalised figures are scaled for each example, so that 0 and 1 are "
        "the lowest and highest scores that any ordering of its units reaches."
    )
    if rows:
        lines = [{name: line.get(name, Cell(ABSENT)) for name in order} for line in lines]
        yield of_columns("Classic metrics", lines, 2, [note])


def breakdown_table(board: Board, answer: Answer) -> Table:
    """Return the recommended method's and the baseline's mask % in each group of examples."""
    method, lines = answer.method or answer.best, []
    for (by, group), rows in groupby(breakdown(board), lambda row: (row["by"], row["group"])):
        by_method = {row["method"]: row for row in rows}
        lowest = min(by_method.values(), key=lambda row: row["mask_percent"])
        line = {"by": Cell(by), "group": Cell(group), "examples": figure(lowest["examples"], "d")}
        line |= {
            f"{name} %": figure(by_method[name]["mask_percent"]) for name in (method, BASELINE) if name in by_method
        }
        if row := by_method.get(method):
            line["gain"] = figure(row["gain"], "+.1f", (row["gain_low"], row["gain_high"]))
        lines.append(line | {"lowest": Cell(lowest["method"], f"({lowest['mask_percent']:.1f})")})
    note = "Mask % by predicted class, by length, and by whether the prediction was right. Small groups are noisy."
    return of_columns("Breakdown", lines, 2, [note])


def detection_table(results: Sequence[Detection]) -> Table:
    """Return the forest's accuracy with a row for each perturbation and a column for each task."""
    columns = [{(row.kind, row.name): row for row in result.rows} for result in results]
    rows = []
    for key in dict.fromkeys(key for column in columns for key in column):
        matches = (column.get(key) for column in columns)
        cells = [Cell(f"{row.mean:.3f}", f"± {row.deviation:.3f}") if row else Cell(ABSENT) for row in matches]
        rows.append([Cell(key[1]), *cells])
    header = ["perturbation", *(f"{result.task} ({result.pairs:,} pairs)" for result in results)]
    return Table("Distribution detection", header, rows)
