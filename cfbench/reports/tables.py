"""A board's tables as plain cells, so that the terminal, Markdown and HTML all show the same."""

from cfbench.reports.boards import BASELINE, Board, Entry, Ranking
from cfbench.reports.cells import Cell, Table
from cfbench.results.schema import LEVELS

LEGEND = (
    "Mask % is the mean share of a text's units that had to be replaced to flip the prediction: lower is more "
    f"faithful. An example that never flips counts as {LEVELS[-1]}. Gain is {BASELINE}'s mask % minus the method's. "
    "Brackets are 95% bootstrap intervals over examples."
)


def overview(board: Board) -> Table:
    """Mask % of every method under every strategy."""
    rows = []
    for summary in board.summaries:
        cells = [_overview_cell(ranking, summary.method) for ranking in board.rankings]
        rows.append([Cell(summary.method), *cells])
    return Table("Mask % by strategy", ["method", *(ranking.strategy for ranking in board.rankings)], rows)


def _overview_cell(ranking: Ranking, method: str) -> Cell:
    entry = ranking.entry(method)
    return Cell(f"{entry.figures.mask_percent:.1f}", best=_leads(ranking, entry)) if entry else Cell("–")


def details(board: Board) -> Table:
    """Every strategy's ranking, one below the other. Columns that would say nothing are left out."""
    entries = [entry for ranking in board.rankings for entry in ranking.entries]
    shown = {
        "gain": any(entry.gain for entry in entries),
        "changed other text %": any(entry.figures.changed_other_text for entry in entries),
        "unscored edits": any(entry.figures.unscored_steps for entry in entries),
    }
    rows = [_details(ranking, entry) for ranking in board.rankings for entry in ranking.entries]
    header = [name for name in rows[0] if shown.get(name, True)]
    return Table("Rankings", header, [[row[name] for name in header] for row in rows], name_columns=2)


def _details(ranking: Ranking, entry: Entry) -> dict[str, Cell]:
    figures = entry.figures
    return {
        "strategy": Cell(ranking.strategy if entry is ranking.entries[0] else ""),
        "method": Cell(entry.method, best=_leads(ranking, entry)),
        "mask %": Cell(f"{figures.mask_percent:.1f}", _interval(figures.mask_percent_ci), _leads(ranking, entry)),
        "flip %": Cell(f"{figures.flip_rate:.1f}"),
        "gain": Cell(f"{entry.gain.mean:+.1f}", _interval(entry.gain.interval)) if entry.gain else Cell(""),
        "changed other text %": Cell(f"{figures.changed_other_text:.1f}"),
        "unscored edits": Cell(str(figures.unscored_steps)),
    }


def costs(board: Board) -> Table:
    generates = any(summary.cost.generator_tokens for summary in board.summaries)
    rows = [
        [
            Cell(summary.method),
            Cell(f"{summary.cost.forward_tokens / summary.n:,.0f}"),
            Cell(f"{summary.cost.backward_tokens / summary.n:,.0f}"),
            *[Cell(f"{summary.cost.generator_tokens / summary.n:,.0f}")] * generates,
            Cell(f"{summary.cost.seconds / summary.n:.2f}"),
            Cell(f"{summary.failures} of {summary.n}"),
        ]
        for summary in board.summaries
    ]
    tokens = ["tokens forward", "tokens backward", *["generator tokens"] * generates]
    return Table("Cost per example", ["method", *tokens, "seconds", "failures"], rows)


def _leads(ranking: Ranking, entry: Entry) -> bool:
    return entry.rank == 1 and ranking.entries[-1].rank > 1


def _interval(bounds: tuple[float, float]) -> str:
    return f"[{bounds[0]:.1f}, {bounds[1]:.1f}]"
