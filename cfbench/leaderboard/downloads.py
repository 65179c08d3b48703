"""The leaderboard's CSV and JSON downloads."""

import json
from collections.abc import Iterator, Sequence

from cfbench.leaderboard.contents import Group, status
from cfbench.leaderboard.rules import Marks
from cfbench.reports.files import csv_table
from cfbench.results.findings import metric_columns
from cfbench.results.schema import Finding, with_interval

DOWNLOADS_VERSION = 1


def downloads(groups: Sequence[Group], marks: Marks) -> dict[str, str]:
    """Return the contents of the site's CSV and JSON downloads, by file name."""
    rankings, standings = list(_rankings(groups, marks)), list(_standings(groups))
    content = {"leaderboard_format_version": DOWNLOADS_VERSION, "overall": standings, "rankings": rankings}
    return {
        "results.csv": csv_table(rankings),
        "overall.csv": csv_table(standings),
        "results.json": json.dumps(content),
    }


def _standings(groups: Sequence[Group]) -> Iterator[Finding]:
    for group in groups:
        for standing in group.standings:
            rank, worst_rank = standing.band or (None, None)
            figures = {
                "borda": standing.borda,
                "gain": standing.gain,
                "tokens": standing.tokens,
                "tasks": len(standing.entries),
                "blind": standing.is_blind,
                "standardised": group.is_standardised,
            }
            yield {"suite": group.name, "method": standing.method, "rank": rank, "worst_rank": worst_rank} | figures


def _rankings(groups: Sequence[Group], marks: Marks) -> Iterator[Finding]:
    for suite, board in ((group.name, board) for group in groups for board in group.boards):
        for ranking in board.rankings:
            for entry in ranking.entries:
                result, figures, versus = ranking.results[entry.method], entry.figures, entry.against_baseline
                summary = result.summary
                yield {"suite": suite, **board.columns, "strategy": ranking.title, "method": entry.method} | {
                    "rank": entry.rank,
                    "worst_rank": entry.worst_rank,
                    **with_interval("mask_percent", ranking.mask_percent(entry)),
                    "flip_rate": figures.flip_rate,
                    "gain": float(versus.differences.mean()) if versus else None,
                    "p_value": versus.p_value if versus else None,
                    "examples": summary.n,
                    "failures": summary.failures,
                    "tokens": summary.mean_tokens,
                    "status": status([result], marks),
                    **metric_columns(ranking, entry),
                }
