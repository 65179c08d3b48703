"""Checking stored results, each against its records and its suite."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cfbench.errors import UserError
from cfbench.results.auditing import audited
from cfbench.results.files import summary_files
from cfbench.results.schema import Result
from cfbench.submissions.rules import require_anchors, require_fit, require_no_texts, require_pinned_labels
from cfbench.submissions.suites import Suite, load_suite

ALL_SUITES = "all"
Checked = list[tuple[Suite, dict[Path, Result]]]


def check_suites(paths: Sequence[Path], name: str) -> Checked:
    """Under `all`, each result must be a submitted one, and is held to the suite that it names."""
    suites = {} if name == ALL_SUITES else {(one := load_suite(name)).suite: one}
    groups: defaultdict[str, dict[Path, Result]] = defaultdict(dict)
    for path in summary_files(paths):
        result = audited(path)
        submission = result.summary.submission
        if name == ALL_SUITES and not submission:
            raise UserError(f"{path} names no suite. Put it on the board with 'cfbench submit'.")
        if submission and submission.suite not in suites:
            if name != ALL_SUITES:
                continue
            suites[submission.suite] = load_suite(submission.suite)
        suite = suites[submission.suite if submission else next(iter(suites))]
        require_fit(suite, result, path)
        require_pinned_labels(result, path)
        if submission:
            if submission.version != suite.version:
                raise UserError(
                    f"{path} is of version {submission.version} of its suite, not {suite.version}. Run it again."
                )
            if path.resolve().parts[-4:] != (expected := suite.path_of(result.summary)).parts:
                raise UserError(f"{path} holds {result.summary.method}, and so belongs at {expected}. Move it there.")
            require_no_texts(suite, result, path)
        groups[suite.suite][path] = result
    if not groups:
        raise UserError(f"None of these results is of the suite '{name}'. Give --suite {ALL_SUITES}.")
    for results in groups.values():
        require_anchors(list(results.values()))
    return [(suites[own], results) for own, results in groups.items()]
