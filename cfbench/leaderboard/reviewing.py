"""A pull request's check: validate its results, run its new methods, and say where they stand."""

import shutil
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from cfbench.attribution.registry import find_methods
from cfbench.config.files import suite_files
from cfbench.config.settings import Settings, parse_names
from cfbench.core.errors import UserError
from cfbench.leaderboard.contents import make_groups
from cfbench.leaderboard.rules import ALL_SUITES, check_suites, require_fit, require_untouched
from cfbench.leaderboard.running import draws_tokens, plan_of, require_alike
from cfbench.leaderboard.site import write_site
from cfbench.leaderboard.suites import BOARD, Suite, load_suite, run_name
from cfbench.reports import tables
from cfbench.reports.cells import band
from cfbench.reports.markdown import markdown_table, markdown_text
from cfbench.results.boards import deciding_ranking, make_boards
from cfbench.results.files import summaries_in
from cfbench.results.schema import Result
from cfbench.run.validation import check_path

METHODS = Path("methods")
DRAWN_COST_SHARE = 0.01  # by which the tokens of a method with a generator may differ on another processor


def review_change(change: Path, base: Path, suite_name: str, settings: Settings) -> Iterator[str]:
    """Paragraphs of Markdown. `change` and `base` are checkouts; cfbench itself must be the base's."""
    if Path(__file__).resolve().is_relative_to(change.resolve() / "cfbench"):
        raise UserError("This cfbench is the change's own, and so takes its new methods for built in. Use the base's.")
    suite = load_suite(suite_name)
    added, stored = set(require_untouched(change / BOARD, base / BOARD)), {}
    if summaries_in(change / BOARD):
        checked = check_suites([change / BOARD], ALL_SUITES if suite_name in suite_files() else suite_name)
        stored = {path: one for _, own in checked for path, one in own.items()}
        with TemporaryDirectory() as folder:  # or an entry could stop the publishing
            write_site(make_groups(list(stored.values())), {}, Path(folder))
    submitted = [one for path, one in stored.items() if path in added]
    yield f"All {len(stored)} results follow from their records and fit their suites. {len(submitted)} are new."
    claims = {_place(one): one for one in submitted if _suite_of(one) == suite.suite}
    ran = yield from _run_new_methods(change, base, suite, {label for label, _ in claims}, settings)
    unsubmitted = []
    for result in ran:
        label, run = _place(result)
        require_fit(suite, result, Path(label))
        if claimed := claims.get((label, run)):
            require_alike(claimed, result.records)
            if abs(_tokens(claimed) - _tokens(result)) > DRAWN_COST_SHARE * _tokens(result) * draws_tokens(result):
                raise UserError(
                    f"{label} on {run} costs {_tokens(result):,} tokens, and not what it says. Run it again."
                )
            yield markdown_text(f"{label} repeats its submitted result on {run}.")
        elif any(label == other for other, _ in claims):
            raise UserError(f"{label} supports {run}, and was not submitted for it. Submit every run.")
        else:
            unsubmitted.append(result)
    repeated = set(map(_place, ran))
    for one in submitted:
        if _suite_of(one) != suite.suite or _place(one) not in repeated:
            yield markdown_text(f"Not repeated here: {' on '.join(_place(one))}, of the {_suite_of(one)} suite.")
    for name in dict.fromkeys([suite.suite, *map(_suite_of, submitted)]):
        trials = unsubmitted if name == suite.suite else []
        board = [one for one in stored.values() if _suite_of(one) == name]
        yield from _standing([*board, *trials], [*(one for one in submitted if _suite_of(one) == name), *trials])


def _run_new_methods(
    change: Path, base: Path, suite: Suite, labels: set[str], settings: Settings
) -> Generator[str, None, list[Result]]:
    """With the options that they were submitted with, or else with their defaults."""
    with TemporaryDirectory() as folder:
        # Only the new files: a changed copy of a built-in method would clash with the base's.
        for path in (change / METHODS).glob("*.py"):
            if not (base / METHODS / path.name).exists():
                shutil.copy(path, folder)
        known, chosen = find_methods([Path(folder)]), []
        for name in sorted(known.keys() - find_methods().keys()):
            own = sorted(label for label in labels if label.partition(":")[0] == name) or [name]
            for line in check_path(known[name].marked_in or known[name].file, parse_names(own), ()):
                yield markdown_text(line.partition(": ")[2])
            chosen += own
        if not chosen:
            yield f"No new file in {METHODS}/ has a method."
            return []
        from cfbench.run.evaluation import evaluate_plans

        settings = replace(settings, methods=chosen, include_paths=[Path(folder)])
        runs = [run for run in suite.runs if run.name in suite.pins]
        plans = [plan for run in runs if (plan := plan_of(suite, run, settings)).methods]
        return [result for results in evaluate_plans(plans, None) for result in results] if plans else []


def _place(result: Result) -> tuple[str, str]:
    return result.summary.method, run_name(result.summary)


def _suite_of(result: Result) -> str:
    return result.summary.submission.suite if result.summary.submission else ""


def _tokens(result: Result) -> int:
    return result.summary.cost.tokens if result.summary.cost else -1


def _standing(everything: Sequence[Result], new: Sequence[Result]) -> Iterator[str]:
    places = set(map(_place, new))
    for board in make_boards(everything):
        ranking = deciding_ranking(board)
        if entries := [entry for entry in ranking.entries if _place(ranking.results[entry.method]) in places]:
            yield f"## {markdown_text(board.title)}"
            for entry in entries:
                rank = band(entry.rank, entry.worst_rank).text
                yield f"**{markdown_text(entry.method)}** has rank {rank} of {len(ranking.entries)}."
            yield markdown_table(tables.details(replace(board, rankings=[ranking])))
