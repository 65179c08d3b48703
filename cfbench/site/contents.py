"""What the leaderboard shows: groups of boards with their overall standings, and each page's address."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from cfbench.analysis.answer import deciding_ranking
from cfbench.analysis.boards import Board, make_boards
from cfbench.analysis.overall import Standing, counted_boards, overall
from cfbench.config.files import suite_files
from cfbench.digests import digest
from cfbench.results.schema import Result, Summary
from cfbench.storage import file_name
from cfbench.submissions.marks import Marks, mark_of
from cfbench.submissions.suites import load_suite, run_name


class Group(NamedTuple):
    """A suite, or with no name the results that belong to none."""

    name: str
    description: str
    boards: list[Board]
    counted: list[Board]
    standings: list[Standing]

    @property
    def title(self) -> str:
        return f"The {self.name} suite" if self.name else "Your runs"

    @property
    def strategies(self) -> str:
        return " or ".join(dict.fromkeys(deciding_ranking(board).strategy for board in self.counted))

    def page_of(self, board: Board) -> str:
        return f"{file_name(f'{self.name}-{board.task}')[:80]}-{board.id}.html"


def make_groups(results: Sequence[Result]) -> list[Group]:
    by_suite = defaultdict(list)
    for result in results:
        submission = result.summary.submission
        by_suite[submission.suite if submission else ""].append(result)
    suites = {name: load_suite(name) for name in by_suite.keys() & suite_files().keys()}
    groups = []
    for name in sorted(by_suite, key=lambda name: (suites[name].order if name in suites else 0, name)):
        if boards := make_boards(by_suite[name]):
            description = suites[name].description if name in suites else ""
            groups.append(Group(name, description, boards, counted_boards(boards), overall(boards)))
    return groups


@cache
def method_page(method: str) -> str:
    """Distinct for any two names, also on a file system that ignores case."""
    plain = file_name(method).lower()[:80]
    return f"{plain}.html" if plain == method else f"{plain}-{digest(method, length=6)}.html"


def status(results: Sequence[Result], marks: Marks) -> str:
    if not results[0].summary.submission:
        return ""
    repeated = sum(mark_of(result) in marks for result in results) if marks else 0
    return "repeated" if repeated == len(results) else "partly repeated" if repeated else "self-reported"


def command(summary: Summary) -> str:
    """The one that repeats the result."""
    method = ["--attributions", f"{summary.method}=FILE"] if summary.cost is None else ["--method", summary.method]
    if summary.submission:
        return shlex.join(
            ["cfbench", "evaluate", "--suite", summary.submission.suite, "--task", run_name(summary), *method]
        )
    config, setup = summary.config, summary.setup
    words = ["cfbench", "evaluate", "--task", summary.task]
    if ((task := config.get("task", {})).get("table") or {}).get("labels_optional"):
        words[2:] = ["--data", task["dataset_path"]]
    words += ["--profile", config["profile"]["profile"]] if "profile" in config else []
    if config.get("predictor", {}).get("model") != config.get("profile", {}).get("predictor", {}).get("model"):
        words += ["--model", setup.predictor["name"]]
    words += ["--limit", str(summary.n), *["--seed", str(setup.seed)] * bool(setup.seed)]
    words += ["--method-seed", str(setup.method_seed)] * (setup.method_seed != setup.seed)
    words += ["--dtype", setup.predictor["dtype"]] * (setup.predictor["dtype"] != "float32")
    words += ["--unit", setup.unit] * (setup.unit != "token")
    return shlex.join([*words, "--strategy", ",".join(summary.results), *method])
