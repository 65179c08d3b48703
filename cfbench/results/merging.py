"""Joining a method's new result with what an earlier run of it measured besides."""

import numpy as np

from cfbench.results.metrics import summary_figures
from cfbench.results.schema import Record, Result, Search, Step


def conflict(result: Result, earlier: Result) -> str:
    """Why the two can't be joined, if they can't."""
    if earlier.summary.method_identity != result.summary.method_identity:
        return "came from other code or options"
    by_id = {record.id: record for record in earlier.records}
    return "" if all(_same_answer(record, by_id.get(record.id)) for record in result.records) else "has other scores"


def superseded(result: Result, earlier: Result) -> list[str]:
    """The strategies whose name now stands for another editor."""
    old = earlier.summary.strategies
    return [name for name, identity in result.summary.strategies.items() if old.get(name, identity) != identity]


def joined(result: Result, earlier: Result) -> Result:
    summary, by_id = result.summary, {record.id: record for record in earlier.records}
    same = [name for name, identity in summary.strategies.items() if earlier.summary.strategies.get(name) == identity]
    records = []
    for record in result.records:
        old = by_id[record.id]
        fuller = {name: _fuller(record.strategies[name], old.strategies[name]) for name in same}
        nll = old.nll if record.nll is None else record.nll
        records.append(
            record.model_copy(update={"strategies": old.strategies | record.strategies | fuller, "nll": nll})
        )
    changes = summary_figures(records, summary.setup.labels)
    changes["strategies"] = earlier.summary.strategies | summary.strategies
    return Result(summary.model_copy(update=changes), records)


def _same_answer(record: Record, earlier: Record | None) -> bool:
    """Up to rounding. A method can change without its own file changing, through a file that it imports."""
    if earlier is None or (earlier.target, earlier.foil) != (record.target, record.foil):
        return False
    new, old = np.array(record.scores or []), np.array(earlier.scores or [])
    return new.shape == old.shape and np.allclose(new, old, rtol=0, atol=1e-3 * np.abs(new).max(initial=0))


def _fuller(new: Search, old: Search) -> Search:
    """A plain run keeps the levels, likelihoods and controls of an earlier one."""
    steps = max(new.steps, old.steps, key=_extent)
    flipped_at = new.flipped_at if steps is new.steps else old.flipped_at
    return Search(
        flipped_at=flipped_at, steps=steps, controls=old.controls | new.controls, bounds=new.bounds or old.bounds
    )


def _extent(steps: list[Step]) -> tuple[int, bool]:
    return len(steps), any(step.nll is not None for step in steps)
