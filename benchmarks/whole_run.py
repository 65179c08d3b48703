"""All methods under all strategies: cfbench from an empty work cache against the plain loop."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import click

from benchmarks import plain
from benchmarks.meter import Reading, metered
from benchmarks.methods import TOLERANCES, largest_difference
from benchmarks.showing import megabytes, print_table
from cfbench.core.cache import Cache
from cfbench.core.console import progress
from cfbench.core.text import Example
from cfbench.editors.loading import load_editor
from cfbench.results.schema import Record
from cfbench.run.pipeline import run_pipeline
from cfbench.run.starting import Run
from cfbench.run.worker import Worker

JOBS = {"predict": "predicting", "attribute": "attributing", "edit": "editing", "score": "scoring edits"}


def compare_whole_run(run: Run, worker: Worker, examples: list[Example], with_plain: bool) -> bool:
    """Prints tables, and returns whether the two agree. Neither is charged for training or for loading models."""
    plan, hardware = run.plan, run.hardware
    Cache().clear()
    with _by_stage() as stages, metered(hardware) as own:
        records = {result.summary.method: result.records for result in run_pipeline(run, examples=examples)}
    loading = stages.pop("loading", 0.0)
    own.seconds -= loading
    stages["cache and records"] = own.seconds - sum(stages.values())
    rows = [[stage, f"{seconds:.1f}", f"{seconds / own.seconds:.0%}"] for stage, seconds in stages.items()]
    print_table(f"Where cfbench's time goes; loading editors took {loading:.1f} s more", ["stage", "s", "share"], rows)

    readings = {"cfbench": own}
    found: list[dict[str, Any]] = []
    if with_plain:
        readings["plain loop"], found = _plain_loop(run, worker, examples)
    rows = [
        [name, f"{one.seconds / len(examples):.3f}", f"{one.seconds / own.seconds:.1f}"]
        + [megabytes(one.peak_bytes), f"{one.share:.0%} of {one.rate / 1e9:,.0f} GFLOP/s" if one.operations else ""]
        for name, one in readings.items()
    ]
    title = f"{len(plan.methods)} methods under {len(plan.strategies)} strategies, {len(examples)} examples"
    print_table(title, ["by", "s an example", "times cfbench's", "peak memory", "matrix rate"], rows)
    return not with_plain or _agree(records, found, hardware.dtype_name)


def _plain_loop(run: Run, worker: Worker, examples: list[Example]) -> tuple[Reading, list[dict[str, Any]]]:
    plan, predictor = run.plan, plain.plain_predictor(worker.predictor)
    editors = {
        label: plain.plain_editor(
            load_editor(spec, str(run.models.trained_folder(label) or spec.model), plan.task, run.hardware)[0]
        )
        for label, spec in plan.strategies.items()
        if spec
    }
    found = []
    with progress("The plain loop") as advance, metered(run.hardware, counts=False) as reading:
        for example in examples:
            found.append(plain.evaluate(plan, predictor, editors, example))
            advance(1 / len(examples))
    return reading, found


def _agree(records: dict[str, list[Record]], found: list[dict[str, Any]], dtype: str) -> bool:
    pairs: list[Any] = [
        (record, *theirs[label]) for label, own in records.items() for record, theirs in zip(own, found, strict=True)
    ]
    error = largest_difference([record.scores for record, _, _ in pairs], [scores for _, scores, _ in pairs])
    searches = [(record.strategies[name], search) for record, _, theirs in pairs for name, search in theirs.items()]
    flips = sum(own.flipped_at == theirs.flipped_at for own, theirs in searches)
    steps = [pair for own, theirs in searches for pair in zip(own.steps, theirs.steps, strict=False)]
    same = sum(own.selected == theirs.selected and theirs.fields in (None, own.fields) for own, theirs in steps)
    click.echo(
        f"\nScores differ by at most {error:.0e} of an example's largest. {same:,} of {len(steps):,} steps have the "
        f"same selection and edit, and {flips:,} of {len(searches):,} searches the same first flip."
    )
    return error < TOLERANCES[dtype] and flips >= (0.99 if dtype == "float32" else 0.7) * len(searches)  # bar near ties


@contextmanager
def _by_stage() -> Iterator[dict[str, float]]:
    seconds: Counter[Any] = Counter()

    def timed(job: Callable[..., Any], stage: str) -> Callable[..., Any]:
        def run(worker: Worker, *arguments: Any) -> Any:
            started = time.perf_counter()
            answer = job(worker, *arguments)
            kind = f" ({worker.editor.spec.kind})" if stage == "editing" else ""
            seconds.update({stage + kind: time.perf_counter() - started})
            return answer

        return run

    with ExitStack() as stack:
        for name, stage in (JOBS | {"load_editor": "loading"}).items():
            stack.enter_context(patch.object(Worker, name, timed(getattr(Worker, name), stage)))
        yield seconds  # type: ignore[misc]
