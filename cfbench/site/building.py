"""Rendering the leaderboard's files, and writing them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from cfbench.analysis.agreement import agreement
from cfbench.analysis.boards import NO_BOARDS, Board
from cfbench.errors import UserError
from cfbench.reports import analysis_tables, tables
from cfbench.reports.templating import environment
from cfbench.reports.writing import write_own_files
from cfbench.results.schema import LEVELS
from cfbench.site import charts, contents, text
from cfbench.site.contents import Group, method_page
from cfbench.site.explorer import explorer_data
from cfbench.storage import ensure_writable
from cfbench.submissions.marks import Marks


def write_site(groups: Sequence[Group], marks: Marks, output: Path) -> None:
    if not groups:
        raise UserError(NO_BOARDS)
    ensure_writable(output, "Give another folder with --output.")
    files = {name: content.encode(errors="replace") for name, content in _files(groups, marks)}
    write_own_files(output, files, "leaderboard", lambda _: True)


def _files(groups: Sequence[Group], marks: Marks) -> Iterator[tuple[str, str]]:
    boards = [(group, board) for group in groups for board in group.boards]
    explorers = {group.page_of(board): data for group, board in boards if (data := explorer_data(board))}
    shared = {
        "groups": groups,
        "explorers": explorers,
        "scale": (LEVELS[0], LEVELS[-1]),
        "status": lambda results: contents.status(results, marks),
        "method_page": method_page,
        "short_name": cache(text.short_name),
    }

    def page(template: str, root: str, **values: Any) -> str:
        return environment().get_template(template).render(shared, root=root, **values)

    yield "index.html", page("index.html", "", overall_legend=text.OVERALL_LEGEND, task_columns=text.TASK_COLUMNS)
    yield "README.md", text.markdown(groups, marks)
    yield from text.downloads(groups, marks).items()
    yield "site.css", environment().get_template("site.css").render()
    yield "site.js", (resources.files("cfbench.site") / "templates" / "site.js").read_text("utf-8")
    entries = defaultdict(list)
    for group, board in boards:
        name = group.page_of(board)
        yield f"tasks/{name}", page("task.html", "../", group=group, board=board, charts=charts, checks=_checks(board))
        if name in explorers:
            yield f"examples/{name}", page("examples.html", "../", group=group, board=board, data=explorers[name])
        for summary in board.summaries:
            entries[summary.method].append((group, board, name, summary))
    for method, own in entries.items():
        commands = dict.fromkeys(contents.command(summary) for *_, summary in own)
        yield f"methods/{method_page(method)}", page("method.html", "../", method=method, runs=own, commands=commands)


def _checks(board: Board) -> list[Any]:
    """The classic metrics are left to `cfbench report`."""
    return [*tables.checks(board, with_classic=False), *analysis_tables.agreement(list(agreement(board)))]
