"""The leaderboard as Markdown and as downloads."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from cfbench.analysis.rows import Row, place, with_interval
from cfbench.errors import UserError
from cfbench.reports import tables
from cfbench.reports.cells import ABSENT, Cell, Table, band, figure, of_columns
from cfbench.reports.data import csv_table
from cfbench.reports.markdown import markdown_rows, markdown_table, markdown_text
from cfbench.site.contents import Group, status
from cfbench.storage import write_atomically
from cfbench.submissions.marks import Marks

FORMAT_VERSION = 1
TASK_COLUMNS = 4  # with more, each has only its own page
OVERALL_LEGEND = (
    "Borda is the percent of the other methods that a method beats, each on the tasks that both ran on. A rank such "
    "as 1–3 spans the places that paired tests over all shared examples leave open. Gain is random's mask % minus the "
    "method's, and tokens are its cost for one example; both are means over the tasks that it ran on."
)
_HEADLINE = re.compile(r"(<!-- leaderboard -->\n).*?(<!-- /leaderboard -->)", re.DOTALL)


def short_name(predictor: str) -> str:
    return re.split(r"[-_]", predictor.rstrip("/").rpartition("/")[2].removeprefix("nli-"))[0] or predictor


def overall_table(group: Group, marks: Marks) -> Table:
    rows = []
    for one in group.standings:
        row = {
            "rank": band(*one.band) if one.band else Cell(ABSENT),
            "method": Cell(one.method),
            "Borda": figure(one.borda, ".0f"),
        }
        row["gain"] = figure(one.gain, "+.1f")
        for board in group.counted if len(group.counted) <= TASK_COLUMNS else ():
            entry = one.entries.get(board.id)
            name = f"{board.task}, {short_name(board.predictor)}"
            row[f"{name} ({board.id})" if name in row else name] = figure(entry.figures.mask_percent if entry else None)
        if len(group.counted) > TASK_COLUMNS:
            row["tasks"] = Cell(f"{len(one.entries)} of {len(group.counted)}")
        rows.append(row | {"tokens": figure(one.tokens, ",.0f"), "status": Cell(status(one.results, marks))})
    notices = {one.method: notice for one in group.standings if (notice := one.results[0].summary.about.notice)}
    table = of_columns(
        f"Overall, under {group.strategies}", rows, notes=[f"{name}: {own}" for name, own in notices.items()]
    )
    return Table(table.title, table.header, table.rows, table.header.index("method") + 1, table.notes)


def markdown(groups: Sequence[Group], marks: Marks) -> str:
    parts = ["# cfbench leaderboard", markdown_text(tables.LEGEND), markdown_text(OVERALL_LEGEND)]
    for group in groups:
        parts += [
            f"## {markdown_text(group.title)}",
            markdown_text(group.description),
            markdown_table(overall_table(group, marks)),
        ]
        for board in group.boards:
            parts += [f"## {markdown_text(board.title)}", markdown_text(f"{board.data_description} {board.caption}.")]
            parts += map(markdown_table, [tables.overview(board), *tables.checks(board), tables.costs(board)])
    return "\n\n".join(filter(None, parts)) + "\n"


def update_readme(path: Path, group: Group, marks: Marks) -> None:
    text = path.read_text("utf-8")
    if not _HEADLINE.search(text):
        raise UserError(
            f"{path} has no place for the table. Add the lines <!-- leaderboard --> and <!-- /leaderboard -->."
        )
    table = overall_table(group, marks)
    lines = "\n\n".join([markdown_rows(table), *map(markdown_text, table.notes)])
    write_atomically(path, _HEADLINE.sub(lambda found: f"{found[1]}{lines}\n{found[2]}", text))


def downloads(groups: Sequence[Group], marks: Marks) -> dict[str, str]:
    rankings, standings = list(_rankings(groups, marks)), list(_standings(groups))
    content = {"leaderboard_format_version": FORMAT_VERSION, "overall": standings, "rankings": rankings}
    return {
        "results.csv": csv_table(rankings),
        "overall.csv": csv_table(standings),
        "results.json": json.dumps(content),
    }


def _standings(groups: Sequence[Group]) -> Iterator[Row]:
    for group in groups:
        for one in group.standings:
            rank, worst_rank = one.band or (None, None)
            figures = {"borda": one.borda, "gain": one.gain, "tokens": one.tokens, "tasks": len(one.entries)}
            yield {"suite": group.name, "method": one.method, "rank": rank, "worst_rank": worst_rank} | figures


def _rankings(groups: Sequence[Group], marks: Marks) -> Iterator[Row]:
    for suite, board in ((group.name, board) for group in groups for board in group.boards):
        for ranking in board.rankings:
            for entry in ranking.entries:
                result, figures, versus = ranking.results[entry.method], entry.figures, entry.against_baseline
                summary = result.summary
                yield {"suite": suite, **place(board), "strategy": ranking.title, "method": entry.method} | {
                    "rank": entry.rank,
                    "worst_rank": entry.worst_rank,
                    **with_interval("mask_percent", (figures.mask_percent, figures.mask_percent_ci)),
                    "flip_rate": figures.flip_rate,
                    "gain": float(versus.differences.mean()) if versus else None,
                    "p_value": versus.p_value if versus else None,
                    "examples": summary.n,
                    "failures": summary.failures,
                    "tokens": summary.mean_tokens,
                    "status": status([result], marks),
                }
