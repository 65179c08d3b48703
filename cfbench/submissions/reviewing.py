"""A pull request's check: validate its results, run its new methods, and say where they stand."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from cfbench.analysis.answer import deciding_ranking
from cfbench.analysis.boards import make_boards
from cfbench.attribution.finding import find_methods, method_files
from cfbench.checking.files import check_path
from cfbench.reports import tables
from cfbench.reports.markdown import markdown_table, markdown_text
from cfbench.results.files import summaries_in
from cfbench.results.schema import Result
from cfbench.settings import Settings
from cfbench.submissions.checking import ALL_SUITES, check_suites
from cfbench.submissions.repeating import require_alike
from cfbench.submissions.rules import require_fit, require_untouched
from cfbench.submissions.running import plan_of
from cfbench.submissions.suites import BOARD, load_suite, suite_files

METHODS = Path("methods")


def review(change: Path, base: Path, suite_name: str, settings: Settings) -> Iterator[str]:
    """Paragraphs of Markdown. `change` and `base` are checkouts; cfbench itself should be the base's."""
    suite = load_suite(suite_name)
    added = set(require_untouched(change / BOARD, base / BOARD))
    held_to = ALL_SUITES if suite_name in suite_files() else suite_name
    stored = {}
    if summaries_in(change / BOARD):
        stored = {path: one for _, own in check_suites([change / BOARD], held_to) for path, one in own.items()}
    submitted = [one for path, one in stored.items() if path in added]
    yield f"All {len(stored)} results follow from their records and fit their suites. {len(submitted)} are new."
    ran = []
    with TemporaryDirectory() as folder:
        # Only the new files: a changed copy of a built-in method would clash with the base's.
        for path in (change / METHODS).glob("*.py"):
            if not (base / METHODS / path.name).exists():
                shutil.copy(path, folder)
        for path in method_files(Path(folder)):
            yield from (markdown_text(line.partition(": ")[2]) for line in check_path(path, (), ()))
        if names := sorted(find_methods([Path(folder)]).keys() - find_methods().keys()):
            from cfbench.evaluation import evaluate_plans

            own = replace(settings, methods=names, include_paths=[Path(folder)])
            plans = [plan for run in suite.runs if (plan := plan_of(suite, run, own)).methods]
            ran = [result for results in evaluate_plans(plans, None) for result in results] if plans else []
    for result in ran:
        require_fit(suite, result, Path(result.summary.method))
        for claimed in (one for one in submitted if _place(one) == _place(result)):
            require_alike(claimed, result.records)
            yield markdown_text(f"{result.summary.method} repeats its submitted result on {result.summary.task}.")
    unsubmitted = [result for result in ran if _place(result) not in map(_place, stored.values())]
    yield from _standing([*stored.values(), *unsubmitted], [*submitted, *unsubmitted])


def _place(result: Result) -> tuple[object, ...]:
    return result.summary.method, result.summary.task, result.summary.setup.model, result.summary.strategies.keys()


def _standing(everything: Sequence[Result], new: Sequence[Result]) -> Iterator[str]:
    names = {(one.summary.method, one.summary.task) for one in new}
    for board in make_boards(everything):
        ranking = deciding_ranking(board)
        if entries := [entry for entry in ranking.entries if (entry.method, board.task) in names]:
            yield f"## {markdown_text(board.title)}"
            for entry in entries:
                places = f"{entry.rank} to {entry.worst_rank}" if entry.worst_rank > entry.rank else entry.rank
                yield f"**{markdown_text(entry.method)}** has rank {places} of {len(ranking.entries)}."
            yield markdown_table(tables.details(replace(board, rankings=[ranking])))
