"""Submitting results: copying them to the board, compressed and without the data set's texts."""

import gzip
import json
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from cfbench.config.settings import Settings
from cfbench.config.task import TWIN
from cfbench.core.console import note
from cfbench.core.digests import digest
from cfbench.core.errors import UserError
from cfbench.core.files import ensure_writable, rewrite, write_atomically, written_atomically
from cfbench.leaderboard.rules import (
    is_other_sample,
    misfit,
    one_sample_each,
    remove_texts,
    require_anchors,
    require_fit,
    require_fitting_cost,
)
from cfbench.leaderboard.running import plan_of, twin_words
from cfbench.leaderboard.suites import METHODS, Pin, Suite, SuiteRun, TwinWords, run_name
from cfbench.results.files import (
    PACKED_SUFFIX,
    LazyResult,
    audited,
    compact_json,
    read_lazily,
    record_json,
    shorten,
    summaries_in,
)
from cfbench.results.schema import BASELINE, ORACLE, Result, Submission, Summary
from cfbench.results.scores import summary_figures


def submit(
    suite: Suite, folders: Sequence[Path], methods: Sequence[str], tuned_on: str, board: Path, pin: bool, replaces: bool
) -> list[Path]:
    """Write the methods' results to the board, and return the paths of their summaries.

    Without `methods`, every result that the board lacks is submitted. Nothing is written unless all checks pass.
    """
    fitting = _fitting_results(suite, folders, methods)
    if pin:
        suite = _with_new_pins(suite, fitting)
    new = {board / suite.path_of(result.summary): result for result in _of_pinned_runs(suite, fitting)}
    existing = [LazyResult(path) for path in summaries_in(board / suite.suite) if not (replaces and path in new)]
    superseded = []
    for path, result in list(new.items()):
        for old in (one for one in existing if one.path == path or is_other_sample(one.summary, result.summary)):
            if replaces:
                superseded.append(old.path)
            elif new.pop(path, None):
                note(f"{result.summary.method} is on the board already, as {old.path}. --replace renews it.")
    existing = [one for one in existing if one.path not in superseded]
    packed = {path: for_the_board(audited(result.path), suite, tuned_on) for path, result in new.items()}
    _require_every_run(suite, list(packed.values()), existing)
    require_anchors(suite, [*existing, *packed.values()])
    ensure_writable(board, "Run this in a checkout of cfbench, or give --board.")
    for path, entry in packed.items():
        write_entry(suite, path, entry)
    for path in superseded:
        path.unlink()
        path.with_suffix(PACKED_SUFFIX).unlink()
    if pin:
        rewrite(suite.pins_path, partial(_with_pins, suite))
    return list(packed)


def write_entry(suite: Suite, path: Path, result: Result) -> None:
    as_json = compact_json if suite.compact else partial(record_json, is_brief=True)
    rows = "".join(f"{as_json(record)}\n" for record in result.records)
    with written_atomically(path.with_suffix(PACKED_SUFFIX)) as file:
        file.write(gzip.compress(rows.encode(), mtime=0))
    write_atomically(path, f"{result.summary.model_dump_json(indent=1)}\n")


def _with_pins(suite: Suite, text: str) -> str:
    """Add the suite's pins to the text of its pins file. Those that the file has stay as they are."""
    return pins_text({name: pin.model_dump(mode="json") for name, pin in suite.pins.items()} | json.loads(text or "{}"))


def pins_text(pins: Mapping[str, object]) -> str:
    """Return a pins file's text, with one pin on each line."""
    compact = partial(json.dumps, separators=(",", ":"), ensure_ascii=False)
    return "{\n" + ",\n".join(f" {compact(name)}: {compact(pin)}" for name, pin in sorted(pins.items())) + "\n}\n"


def _require_every_run(suite: Suite, new: Sequence[Result], existing: Sequence[Result]) -> None:
    """Refuse an entry that lacks a run which it supports. The suite itself chooses the runs of the methods it lists."""
    entries = {one.summary.method: one.summary for one in new}
    done = {(one.summary.method, run_name(one.summary)) for one in (*new, *existing)}
    for summary in (one for method, one in entries.items() if not any(run.lists(method) for run in suite.runs)):
        for run in (run for run in suite.pinned_runs if (summary.method, run.name) not in done):
            if _supports(suite, run, summary):
                given = "--include-path methods --method " if summary.cost else "--attributions "
                given += shlex.quote(summary.method if summary.cost else f"{summary.method}=FILE")
                raise UserError(
                    f"{summary.method} lacks the run {run.name}, and an entry needs every run that it supports. Run: "
                    f"cfbench evaluate --suite {suite.suite} --task {run.name} {given}"
                )


def _supports(suite: Suite, run: SuiteRun, summary: Summary) -> bool:
    """Only the method's code can show that it does not support a run, so without that code the answer is yes.

    A file of scores needs no run on a twin, because other tools cannot load one.
    """
    if not summary.cost:
        return not run.task.endswith(f"+{TWIN}")
    settings = Settings(methods=[summary.method], include_paths=[METHODS] if METHODS.is_dir() else [])
    try:
        return bool(plan_of(suite, run, settings).methods)
    except UserError:  # the method or the task is not in this checkout
        return True


def _fitting_results(suite: Suite, folders: Sequence[Path], methods: Sequence[str]) -> list[LazyResult]:
    """Return the results that fit the suite. Refuse, with the reason, if there is none for a requested method."""
    candidates = [result for result in read_lazily(folders) if suite.run_of(result.summary)]
    candidates = [result for result in candidates if not methods or result.summary.method in methods]
    fitting = one_sample_each(suite, [result for result in candidates if not misfit(suite, result)])
    if (lacking := set(methods) - {result.summary.method for result in fitting}) or not fitting:
        for result in candidates:
            if result.summary.method in lacking or not fitting:
                require_fit(suite, result, result.path)
        names = ", ".join(sorted(lacking)) or "any method"
        raise UserError(f"There is no result of {names} for this suite. Run 'cfbench evaluate --suite {suite.suite}'.")
    return fitting


def _of_pinned_runs(suite: Suite, fitting: list[LazyResult]) -> list[LazyResult]:
    """Leave out the results of runs that are not pinned yet, with a note. Refuse if no result is left."""
    pinned = [result for result in fitting if suite.pin_name_of(result.summary) in suite.pins]
    if pinned and (waiting := {suite.pin_name_of(result.summary) for result in fitting} - suite.pins.keys()):
        note(f"Leaving out {', '.join(sorted(waiting))}, which the suite has not pinned yet.")
    for result in pinned or fitting:
        require_fit(suite, result, result.path)
        require_fitting_cost(suite, result.summary)
    return pinned


def _with_new_pins(suite: Suite, results: Sequence[Result]) -> Suite:
    """Return the suite with its unpinned runs pinned to these results. Existing pins never change."""
    pins = dict(suite.pins)
    for result in results:
        if (name := suite.pin_name_of(summary := result.summary)) not in pins:
            strategies = {label: summary.strategies[label] for label in suite.strategies}
            twin = _twin_of(suite, summary) if summary.is_twin and name == run_name(summary) else None
            pins[name] = Pin(setup=summary.setup, strategies=strategies, ids=list(result.ids), twin=twin)
    return suite.model_copy(update={"pins": pins})


def _twin_of(suite: Suite, summary: Summary) -> TwinWords:
    """A result has only a digest of its twin's words, so they come from the cache, or are chosen again."""
    run = suite.run_of(summary)
    assert run is not None
    words = twin_words(suite, run)
    if digest([*words.model_dump().values()]) != summary.setup.predictor["twin"]["words"]:
        raise UserError(f"This machine makes another twin for {run.name} than the result had. Pin it where it ran.")
    return words


def for_the_board(result: Result, suite: Suite, tuned_on: str) -> Result:
    """Reduce a result to the suite's strategies, remove its texts and local paths, and mark it as submitted."""
    summary, records = result.summary, result.records
    for record in records:
        record.strategies = {name: record.strategies[name] for name in suite.strategies}
        for search in record.strategies.values() if suite.oracle and summary.method != BASELINE else ():
            search.controls.pop(ORACLE, None)
        if not suite.keeps_texts:
            remove_texts(record)
        if suite.compact:
            shorten(record)
    task = summary.config["task"]
    if Path(task["dataset_path"]).is_absolute():
        task["dataset_path"] = Path(task["dataset_path"]).name
    changes = summary_figures(records, summary.setup) | {
        "strategies": {name: summary.strategies[name] for name in suite.strategies},
        "by_flips": [],
        "submission": Submission(suite=suite.suite, version=suite.version, tuned_on=tuned_on, metric=suite.metric),
        "compact": suite.compact,
        "setup": suite.setup_on_board(summary),
    }
    return Result(summary.model_copy(update=changes), records)
