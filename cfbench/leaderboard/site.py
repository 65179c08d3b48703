"""Building the leaderboard's static site: the index, and pages for each task, its examples and each method."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from cfbench.core.console import printable
from cfbench.core.errors import UserError
from cfbench.core.files import ensure_writable, write_own_files
from cfbench.core.selection import LEVELS
from cfbench.leaderboard import charts, contents
from cfbench.leaderboard.contents import Group, method_page
from cfbench.leaderboard.rules import Marks
from cfbench.reports import marking, sections, tables
from cfbench.reports.cells import Table
from cfbench.reports.html import environment
from cfbench.results.agreement import agreement
from cfbench.results.boards import NO_BOARDS, Board, deciding_ranking
from cfbench.results.schema import BASELINE, Record

# The limits of a page of examples.
MOST_METHODS = 24
MOST_UNITS = 60_000  # over all methods and examples, which makes about a megabyte for each strategy


def write_site(groups: Sequence[Group], marks: Marks, output: Path) -> None:
    """Write the whole site into `output`, replacing the files of an earlier build."""
    if not groups:
        raise UserError(NO_BOARDS)
    ensure_writable(output, "Give another folder with --output.")
    files = {name: content.encode(errors="replace") for name, content in _files(groups, marks)}
    write_own_files(output, files, "leaderboard", lambda _: True)


def _files(groups: Sequence[Group], marks: Marks) -> Iterator[tuple[str, str]]:
    """Yield the path and content of each of the site's files."""
    templates = environment("cfbench.leaderboard")
    boards = [(group, board) for group in groups for board in group.boards]
    explorers = {group.page_of(board): data for group, board in boards if (data := explorer_data(board))}
    shared = {
        "groups": groups,
        "explorers": explorers,
        "scale": (LEVELS[0], LEVELS[-1]),
        "status": lambda results: contents.status(results, marks),
        "method_page": method_page,
        "short_name": cache(contents.short_name),
    }

    def page(template: str, root: str, **values: Any) -> str:
        return templates.get_template(template).render(shared, root=root, **values)

    yield (
        "index.html",
        page("index.html", "", overall_legend=contents.OVERALL_LEGEND, task_columns=contents.TASK_COLUMNS),
    )
    yield "README.md", contents.markdown(groups, marks)
    yield from contents.downloads(groups, marks).items()
    yield "site.css", templates.get_template("site.css").render()
    yield "site.js", (resources.files("cfbench.leaderboard") / "templates" / "site.js").read_text("utf-8")
    entries = defaultdict(list)
    for group, board in boards:
        name = group.page_of(board)
        yield f"tasks/{name}", page("task.html", "../", group=group, board=board, charts=charts, checks=_checks(board))
        if name in explorers:
            yield f"examples/{name}", page("examples.html", "../", group=group, board=board, data=explorers[name])
        for summary in board.summaries:
            entries[summary.method].append((group, board, name, summary))
    for method, runs in entries.items():
        commands = dict.fromkeys(contents.command(summary) for *_, summary in runs)
        yield f"methods/{method_page(method)}", page("method.html", "../", method=method, runs=runs, commands=commands)


def _checks(board: Board) -> list[Table]:
    """Return the tables below a task's rankings. The classic metrics appear only in `cfbench report`."""
    return [*tables.checks(board, with_classic=False), *sections.agreement(list(agreement(board)))]


def explorer_data(board: Board) -> dict[str, Any] | None:
    """Return the data for a board's page of examples, or None if its results hold no texts."""
    ranking = deciding_ranking(board)
    names = [entry.method for entry in ranking.entries if ranking.results[entry.method].has_texts]
    if not (names := [name for place, name in enumerate(names) if place < MOST_METHODS - 1 or name == BASELINE]):
        return None
    records = {name: {record.id: record for record in ranking.results[name].records} for name in names}
    examples: list[dict[str, Any]] = []
    units = 0
    for id_, first in records[names[0]].items():
        if (units := units + len(names) * len(first.units)) > MOST_UNITS and examples:
            break
        examples.append(
            {
                "text": printable(" | ".join((first.fields or {}).values())),
                **first.model_dump(include={"id", "target", "foil", "gold"}),
                "methods": [_card(records[name][id_]) for name in names],
            }
        )
    shown = [name for place, name in enumerate(names) if place < 3 or name == BASELINE]
    strategies = list(dict.fromkeys([ranking.strategy, *(other.strategy for other in board.rankings)]))
    return {"methods": names, "shown": shown, "strategies": strategies, "examples": examples}


def _card(record: Record) -> dict[str, Any]:
    """Return one method's heat map of an example, and its edits up to the first flip."""
    heat = [[(printable(text), share and round(share, 2)) for text, share in pieces] for pieces in marking.heat(record)]
    edits = {
        strategy: [
            {
                "percent": step.percent,
                "margin": step.margin and float(f"{step.margin:.3g}"),
                "fields": [
                    [(printable(text), kind) for text, kind in pieces] for pieces in marking.changes(record, step)
                ],
            }
            for step in search.steps
            if step.percent <= (search.flipped_at or step.percent)
        ]
        for strategy, search in record.strategies.items()
    }
    return {"error": record.error, "heat": heat, "edits": edits}
