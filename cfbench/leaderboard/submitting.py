"""Putting results on the board: without their texts, and compressed."""

import gzip
import json
from collections.abc import Sequence
from pathlib import Path

from cfbench.core.console import note
from cfbench.core.errors import UserError
from cfbench.core.files import ensure_writable, write_atomically, written_atomically
from cfbench.leaderboard.rules import kind_of, misfit, require_anchors, require_fit
from cfbench.leaderboard.suites import Pin, Suite, run_name
from cfbench.results.auditing import audited
from cfbench.results.files import PACKED_SUFFIX, record_json, summaries_in
from cfbench.results.lazy import LazyResult, read_lazily
from cfbench.results.metrics import summary_figures
from cfbench.results.schema import Result, Submission


def submit(
    suite: Suite, folders: Sequence[Path], methods: Sequence[str], tuned_on: str, board: Path, pin: bool, replaces: bool
) -> list[Path]:
    """Returns the summaries that were written. Without `methods`, it takes all that the board lacks."""
    found = [one for one in read_lazily(folders) if suite.run_of(one.summary)]
    found = [one for one in found if not methods or one.summary.method in methods]
    fitting = [one for one in found if not misfit(suite, one)]
    if (lacking := set(methods) - {one.summary.method for one in fitting}) or not fitting:
        for other in (one for one in found if one.summary.method in lacking or not fitting):
            require_fit(suite, other, other.path)
        names = ", ".join(sorted(lacking)) or "any method"
        raise UserError(f"There is no result of {names} for this suite. Run 'cfbench evaluate --suite {suite.suite}'.")
    if pin:
        suite = _pinned(suite, fitting)
    pinned = [one for one in fitting if run_name(one.summary) in suite.pins]
    if pinned and (waiting := {run_name(one.summary) for one in fitting} - suite.pins.keys()):
        note(f"Leaving out {', '.join(sorted(waiting))}, which the suite has not pinned yet.")
    for one in (fitting := pinned or fitting):
        require_fit(suite, one, one.path)
    new = {board / suite.path_of(one.summary): one for one in fitting}
    for path in [path for path in new if path.exists() and not replaces]:
        note(f"{new.pop(path).summary.method} is on the board already, as {path}. --replace renews it.")
    there = [LazyResult(path) for path in summaries_in(board / suite.suite) if path not in new]
    packed = {path: _for_the_board(audited(one.path), suite, tuned_on) for path, one in new.items()}
    require_anchors([*there, *packed.values()])
    ensure_writable(board, "Run this in a checkout of cfbench, or give --board.")
    for path, result in packed.items():
        rows = "".join(f"{record_json(record, is_brief=True)}\n" for record in result.records)
        with written_atomically(path.with_suffix(PACKED_SUFFIX)) as file:
            file.write(gzip.compress(rows.encode(), mtime=0))
        write_atomically(path, f"{result.summary.model_dump_json(indent=1)}\n")
    if pin:
        lines = (f" {json.dumps(name)}: {own.model_dump_json()}" for name, own in sorted(suite.pins.items()))
        write_atomically(suite.pins_path, "{\n" + ",\n".join(lines) + "\n}\n")
    return list(packed)


def _pinned(suite: Suite, results: Sequence[Result]) -> Suite:
    """What is pinned stays."""
    pins = dict(suite.pins)
    for result in results:
        if run := suite.run_of(summary := result.summary):
            strategies = {name: summary.strategies[name] for name in suite.strategies}
            pins.setdefault(run.name, Pin(setup=summary.setup, strategies=strategies, ids=list(result.ids)))
    return suite.model_copy(update={"pins": pins})


def _for_the_board(result: Result, suite: Suite, tuned_on: str) -> Result:
    summary, records = result.summary, result.records
    for record in records:
        record.strategies = {name: record.strategies[name] for name in suite.strategies}
        if not suite.keeps_texts:
            record.fields = record.prompt = None
            record.error = record.error and kind_of(record.error)
            for search in record.strategies.values():
                for step in (step for walk in (search, *search.controls.values()) for step in walk.steps):
                    step.fields = None
    task = summary.config["task"]
    if Path(task["dataset_path"]).is_absolute():
        task["dataset_path"] = Path(task["dataset_path"]).name
    changes = summary_figures(records, summary.setup.labels) | {
        "strategies": {name: summary.strategies[name] for name in suite.strategies},
        "submission": Submission(suite=suite.suite, version=suite.version, tuned_on=tuned_on),
    }
    return Result(summary.model_copy(update=changes), records)
