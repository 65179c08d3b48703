"""Scoring a board's stored attributions again, after cfbench has changed the edits of one of its suite's strategies."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cfbench.core.errors import UserError
from cfbench.core.files import ensure_writable, rewrite
from cfbench.leaderboard.rules import DROP_TOLERANCE
from cfbench.leaderboard.running import bare_plan, pinned_examples, with_oracle
from cfbench.leaderboard.submitting import for_the_board, pins_text, write_entry
from cfbench.leaderboard.suites import Pin, Suite, SuiteRun
from cfbench.results.files import LazyResult, audited, summaries_in
from cfbench.results.schema import Result, is_current, version_changes

if TYPE_CHECKING:
    from cfbench.predictors.predictions import Prediction

RUN_AGAIN = "Remove the run's pins and results, and run it again."


def rescore(suite: Suite, runs: Sequence[SuiteRun], board: Path) -> Iterator[str]:
    """Renew the results and the pins of the outdated runs, one run at a time. Yield a line about each."""
    ensure_writable(board, "Run this in a checkout of cfbench, or give --board.")
    stored = [LazyResult(path) for path in summaries_in(board / suite.suite)]
    for run in runs:
        paths: dict[str, list[Path]] = {}  # by pin
        own_results = [one for one in stored if suite.run_of(one.summary) == run]
        setups = [one.summary.setup for one in own_results]
        if changes := {change for one in setups for change in version_changes(one.versions, one.current_versions)}:
            changed = " and ".join(sorted(changes))
            yield f"{run.name}'s attributions no longer hold, since cfbench has changed {changed}. {RUN_AGAIN}"
            continue
        for result in (one for one in own_results if _outdated_strategies(one)):
            paths.setdefault(suite.pin_name_of(result.summary), []).append(result.path)
        if not paths:
            yield f"{run.name} has no outdated result."
            continue
        renewed: dict[Path, Result] = {}
        pins = {}
        for name, own in paths.items():
            results = _rescored(suite, run, suite.pins[name], list(map(audited, own)))
            renewed |= zip(own, results, strict=True)
            pins[name] = suite.pins[name].model_copy(update={"strategies": results[0].summary.strategies})
        for path, entry in renewed.items():
            write_entry(suite, path, entry)
        rewrite(suite.pins_path, partial(_with_pins_replaced, pins))
        yield f"{run.name} has {len(renewed)} results under the new edits."


def _outdated_strategies(result: Result) -> list[str]:
    return [name for name, own in result.summary.strategies.items() if not is_current(own)]


def _with_pins_replaced(pins: dict[str, Pin], text: str) -> str:
    return pins_text(json.loads(text) | {name: pin.model_dump(mode="json") for name, pin in pins.items()})


def _rescored(suite: Suite, run: SuiteRun, pin: Pin, results: list[Result]) -> list[Result]:
    """Return the results with new searches under the outdated strategies. Attributions and costs are kept."""
    from cfbench.leaderboard.isolation import replaying_result
    from cfbench.run.driver import predict
    from cfbench.run.pipeline import run_pipeline
    from cfbench.run.runner import started

    plan = bare_plan(suite, run)
    outdated = {name for result in results for name in _outdated_strategies(result)}
    strategies = {name: editor for name, editor in plan.strategies.items() if name in outdated}
    plan = replace(plan, methods=list(map(replaying_result, results)), strategies=strategies, ood_methods=run.ood)
    plan = with_oracle(suite, plan)
    with started([plan]) as (started_run,):
        _require_same_predictions(results, predict(started_run, examples := pinned_examples(pin, plan)).predictions)
        replayed = run_pipeline(started_run, examples=examples)
    return [_merged(suite, old, new) for old, new in zip(results, replayed, strict=True)]


def _require_same_predictions(results: list[Result], predictions: Sequence["Prediction"]) -> None:
    from cfbench.run.records import prediction_record

    by_id = {record.id: record for record in map(prediction_record, predictions)}
    for summary, old in ((result.summary, record) for result in results for record in result.records):
        new = by_id.get(old.id)
        if (
            not new
            or (new.textless, new.units) != (old.textless, old.units)
            or abs(new.margin - old.margin) > DROP_TOLERANCE * (1 + abs(old.margin))
        ):
            raise UserError(
                f"On {summary.task}, the example {old.id} now gets another prediction than {summary.method} explained, "
                f"so its attributions no longer hold. {RUN_AGAIN}"
            )


def _merged(suite: Suite, old: Result, new: Result) -> Result:
    summary, by_id = old.summary, {record.id: record for record in new.records}
    assert summary.submission
    for record in old.records:
        record.strategies |= by_id[record.id].strategies
    changes = {
        "strategies": summary.strategies | new.summary.strategies,
        "step_seconds": {name: own for name, own in summary.step_seconds.items() if name not in new.summary.results},
        "input_tokens": new.summary.input_tokens,
    }
    return for_the_board(Result(summary.model_copy(update=changes), old.records), suite, summary.submission.tuned_on)
