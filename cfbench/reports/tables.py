"""A board's tables as plain cells, so that the terminal, Markdown, LaTeX and HTML all show the same."""

from cfbench.analysis import findings
from cfbench.analysis.boards import Board, Entry, Ranking
from cfbench.analysis.rows import tested
from cfbench.names import BASELINE
from cfbench.reports import control_tables
from cfbench.reports.cells import ABSENT, Cell, Table, band, figure, of_columns
from cfbench.reports.from_rows import gain
from cfbench.results.schema import LEVELS, Cost

LEGEND = (
    "Mask % is the mean share of a text's units that had to be replaced to flip the prediction: lower is more "
    f"faithful. An example that never flips counts as {LEVELS[-1]}. Gain is {BASELINE}'s mask % minus the method's. "
    "Brackets are 95% intervals over examples, and * is p < 0.05 in a paired permutation test with Holm's correction. "
    "A rank such as 1–3 spans the places that these examples can't rule out."
)
OWN_PERTURBATION = "† The method itself uses this perturbation, which favours it."
UNINFORMATIVE = f"‡ Uninformative: on these examples, not even the oracle beats {BASELINE} significantly."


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


def _details(ranking: Ranking, entry: Entry) -> dict[str, Cell]:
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
        *control_tables.fitness(findings.of_rankings(board, findings.fitness)),
        *control_tables.controls(findings.of_rankings(board, findings.controls)),
        *control_tables.out_of_distribution(findings.of_rankings(board, findings.out_of_distribution)),
        *control_tables.classic(findings.of_rankings(board, findings.classic) if with_classic else []),
    ]


def _title(ranking: Ranking) -> str:
    return ranking.title + "‡" * bool(ranking.uninformative)


def _marks(board: Board) -> list[str]:
    is_own = any(entry.is_own_perturbation for ranking in board.rankings for entry in ranking.entries)
    return [OWN_PERTURBATION] * is_own + [UNINFORMATIVE] * any(ranking.uninformative for ranking in board.rankings)


def _is_in_doubt(ranking: Ranking) -> bool:
    gains = [entry.against_baseline for entry in ranking.entries if entry.against_baseline]
    return bool(gains) and ranking.uninformative is None and not any(one.is_better for one in gains)


def _leads(ranking: Ranking, entry: Entry) -> bool:
    return entry.rank == 1 and any(other.rank > 1 for other in reversed(ranking.entries))
