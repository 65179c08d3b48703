"""Computing some of a result's examples again, from nothing."""

import os
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from cfbench.attribution.finding import find_methods
from cfbench.console import note
from cfbench.data.examples import load_sample
from cfbench.errors import UserError
from cfbench.plan import Plan
from cfbench.results.schema import LEVELS, Record, Result, counted_levels
from cfbench.settings import Settings
from cfbench.submissions.running import plan_of
from cfbench.submissions.suites import Suite

if TYPE_CHECKING:
    from cfbench.pipeline import Run

# Another processor rounds otherwise, which now and then swaps two units or two of an editor's words.
SCORE_TOLERANCE, DIFFERING_SHARE = 0.02, 0.1
POINTS = 0.25  # of mask %, beyond one example, by which all such differences may favour the method


def repeat(suite: Suite, results: Sequence[Result], count: int, settings: Settings) -> Iterator[tuple[Result, int]]:
    """Yields each result that could be repeated, with how many examples were. One that differs is refused."""
    from cfbench.evaluation import setup_of

    known = find_methods(settings.include_paths)
    for run in suite.runs:
        own = {one.summary.method: one for one in results if suite.run_of(one.summary) == run}
        for label in [label for label in own if label.partition(":")[0] not in known]:
            del own[label]
            note(f"{label} on {run.name} can't be repeated without its code. Give --include-path.")
        if not own:
            continue
        plan = plan_of(suite, run, replace(settings, methods=list(own)))
        ids = set(random.sample(pinned := suite.pins[run.name].ids, min(count, len(pinned))))
        examples = [
            one for one in load_sample(plan.task, suite.seed, suite.limit, settings.data_dir).examples if one.id in ids
        ]
        if len(examples) < len(ids):
            raise UserError(f"This copy of {run.task} lacks some of the suite's examples. Use the hub's.")
        with _started_afresh(replace(plan, settings=replace(plan.settings, fitness=False))) as runs:
            for going in runs:
                going.predict(examples)
                going.attribute()
                going.search(list(plan.strategies))
                for method in plan.methods:
                    summary = own[method.label].summary
                    editors = {label: going.strategy_identity(label) for label in plan.strategies}
                    if (setup_of(going).model, editors) != (summary.setup.model, summary.strategies):
                        note(
                            f"{method.label} on {run.name} can't be repeated: it ran with other weights than are here."
                        )
                    else:
                        require_alike(own[method.label], going.records(method))
                        yield own[method.label], len(examples)


def draws_tokens(result: Result) -> bool:
    """From a generator. Rounding changes a rare draw, and with it that example's scores and cost."""
    return bool(result.summary.cost and result.summary.cost.generator_tokens)


def require_alike(result: Result, again: Sequence[Record]) -> None:
    name = f"{result.summary.method} on {result.summary.task}"
    claimed = {record.id: record for record in result.records}
    excused = int(DIFFERING_SHARE * len(again)) if draws_tokens(result) else 0
    for record in again:
        said = claimed[record.id]
        theirs, ours = np.array(said.scores or []), np.array(record.scores or [])
        if (said.target, said.foil, said.units) != (record.target, record.foil, record.units):
            raise UserError(f"{name} doesn't repeat: the example {record.id} gets another prediction. Run it again.")
        tolerance = SCORE_TOLERANCE * np.abs(ours).max(initial=0)
        if theirs.shape != ours.shape or not np.allclose(theirs, ours, 0, tolerance):
            if not excused:
                raise UserError(f"{name} doesn't repeat: the example {record.id} gets other scores. Run it again.")
            excused -= 1
    for strategy in result.summary.results:
        told = [claimed[one.id].strategies[strategy].flipped_at for one in again]
        found = [one.strategies[strategy].flipped_at for one in again]
        differing = [i for i in range(len(again)) if told[i] != found[i]]
        gained = (counted_levels(found) - counted_levels(told)).sum()
        if len(differing) > DIFFERING_SHARE * len(again) or gained > LEVELS[-1] - LEVELS[0] + POINTS * len(again):
            first = differing[0]
            raise UserError(
                f"{name} doesn't repeat on {len(differing)} of {len(again)} examples under {strategy}: "
                f"{again[first].id} flips at {found[first]}, not at {told[first]}. Run it again."
            )


@contextmanager
def _started_afresh(plan: Plan) -> Iterator[list["Run"]]:
    """Runs with an empty store of work, since stored work would only repeat itself.

    A run opens that store as it starts. Trained models and downloads are looked up later, in the usual cache.
    """
    from cfbench.execution.starting import started

    earlier = os.environ.get("CFBENCH_CACHE_DIR")
    with TemporaryDirectory() as folder, ExitStack() as stack:
        os.environ["CFBENCH_CACHE_DIR"] = folder
        try:
            runs = stack.enter_context(started([plan]))
        finally:
            del os.environ["CFBENCH_CACHE_DIR"]
            if earlier is not None:
                os.environ["CFBENCH_CACHE_DIR"] = earlier
        yield runs
