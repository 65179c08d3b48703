"""A board's tables as plain cells, so that the terminal, Markdown, LaTeX and HTML all show the same."""

from collections.abc import Iterator
from itertools import groupby
from statistics import fmean

from cfbench.core.selection import LEVELS
from cfbench.reports.cells import ABSENT, Cell, Table, band, figure, gain, of_columns, p_value, pivot, ranged
from cfbench.results import findings
from cfbench.results.answer import Answer, breakdown
from cfbench.results.boards import Board, RankedMethod, Ranking
from cfbench.results.metrics import METRICS
from cfbench.results.rows import Finding, tested
from cfbench.results.schema import BASELINE, ORACLE, Cost

LEGEND = (
    "Mask % is the mean share of a text's units that had to be replaced to flip the prediction: lower is more "
    f"faithful. An example that never flips counts as {LEVELS[-1]}. Gain is {BASELINE}'s mask % minus the method's. "
    "Brackets are 95% intervals over examples, and * is p < 0.05 in a paired permutation test with Holm's correction. "
    "A rank such as 1–3 spans the places that these examples can't rule out."
)
OWN_PERTURBATION = "† The method itself uses this perturbation, which favours it."
UNINFORMATIVE = f"‡ Uninformative: on these examples, not even the oracle beats {BASELINE} significantly."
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


def overview(board: Board) -> Table:
    """Mask % of every method under every strategy."""
    rows = []
    for summary in board.summaries:
        cells = [_overview_cell(ranking, summary.method) for ranking in board.rankings]
        rows.append([Cell(summary.method), *cells])
    notes = ["Bold: no method is significantly better.", *_marks(board)]
    return Table("Mask % by strategy", ["method", *map(_title, board.rankings)], rows, notes=notes)


def _overview_cell(ranking: Ranking, method: str) -> Cell:
    if not (entry := ranking.entry(method)):
        return Cell(ABSENT)
    return figure(entry.figures.mask_percent, mark="†" * entry.is_own_perturbation)._replace(
        best=_leads(ranking, entry)
    )


def details(board: Board) -> Table:
    """Every strategy's ranking, one below the other."""
    rows = [_details(ranking, entry) for ranking in board.rankings for entry in ranking.entries]
    doubts = [ranking.title for ranking in board.rankings if _is_in_doubt(ranking)]
    advice = f"No method beats {BASELINE} under {', '.join(doubts)}. --control oracle shows whether any could."
    return of_columns("Rankings", rows, 2, [*_marks(board), *[advice] * bool(doubts)])


def _details(ranking: Ranking, entry: RankedMethod) -> dict[str, Cell]:
    figures, versus, leads = entry.figures, entry.against_baseline, _leads(ranking, entry)
    return {
        "strategy": Cell(_title(ranking)),
        "method": Cell(entry.method + "†" * entry.is_own_perturbation, best=leads),
        "rank": band(entry.rank, entry.worst_rank) if len(ranking.entries) > 1 else Cell(""),
        "mask %": figure(figures.mask_percent, interval=figures.mask_percent_ci)._replace(best=leads),
        "flip %": figure(figures.flip_rate),
        "gain": gain(tested(versus)) if versus else Cell(""),
        "changed other text %": figure(figures.changed_other_text or None),
        "unscored edits": figure(figures.unscored_steps or None, "d"),
    }


def costs(board: Board) -> Table:
    rows = [
        {"method": Cell(one.method), **_cost(one.cost, one.n), "failures": Cell(f"{one.failures} of {one.n}")}
        for one in sorted(board.summaries, key=lambda one: one.cost is None)
    ]
    notes = [f"{one.method}: {one.about.notice}" for one in board.summaries if one.about.notice]
    notes += [f"{one.method} was computed elsewhere, at an unknown cost." for one in board.summaries if not one.cost]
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
    """What goes with every ranking: the editors' fitness, and whatever controls and other metrics were run."""
    return [
        *fitness(findings.of_rankings(board, findings.fitness)),
        *controls(findings.of_rankings(board, findings.controls)),
        *out_of_distribution(findings.of_rankings(board, findings.out_of_distribution)),
        *classic(findings.of_rankings(board, findings.classic) if with_classic else []),
    ]


def _title(ranking: Ranking) -> str:
    return ranking.title + "‡" * bool(ranking.uninformative)


def _marks(board: Board) -> list[str]:
    is_own = any(entry.is_own_perturbation for ranking in board.rankings for entry in ranking.entries)
    return [OWN_PERTURBATION] * is_own + [UNINFORMATIVE] * any(ranking.uninformative for ranking in board.rankings)


def _is_in_doubt(ranking: Ranking) -> bool:
    gains = [entry.against_baseline for entry in ranking.entries if entry.against_baseline]
    return bool(gains) and ranking.uninformative is None and not any(one.is_better for one in gains)


def _leads(ranking: Ranking, entry: RankedMethod) -> bool:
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
    note = f"Gain is the method's over its control, and the oracle's over {BASELINE}. The oracle is never ranked."
    if rows:
        yield of_columns("Controls", lines, 2, [note])


def out_of_distribution(rows: list[Finding]) -> Iterator[Table]:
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


def classic(rows: list[Finding]) -> Iterator[Table]:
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
