"""Joining a method's new result with what an earlier run of it measured besides."""

import numpy as np

from cfbench.results.metrics import summary_figures
from cfbench.results.schema import LEVELS, Record, Result, Search, Step
from cfbench.strategies.selection import rank_units, select


def conflict(result: Result, earlier: Result) -> str:
    """Why the two can't be joined, if they can't."""
    if earlier.summary.method_identity != result.summary.method_identity:
        return "came from other code or options"
    by_id = {record.id: record for record in earlier.records}
    seed = result.summary.setup.seed
    return "" if all(_same_answer(one, by_id.get(one.id), seed) for one in result.records) else "has other scores"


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


def _same_answer(record: Record, earlier: Record | None, seed: int) -> bool:
    """Up to such rounding as selects the same units. A method can change through data that it reads."""
    if earlier is None or (earlier.target, earlier.foil) != (record.target, record.foil):
        return False
    new, old = np.array(record.scores or []), np.array(earlier.scores or [])
    if new.shape != old.shape or not np.allclose(new, old, rtol=0, atol=1e-3 * np.abs(new).max(initial=0)):
        return False
    ours, theirs = (rank_units(scores, seed, record.id) for scores in (new, old))
    return all(select(ours, level) == select(theirs, level) for level in LEVELS)


def _fuller(new: Search, old: Search) -> Search:
    """A plain run keeps the levels, likelihoods and controls of an earlier one."""
    steps = max(new.steps, old.steps, key=_extent)
    flipped_at = new.flipped_at if steps is new.steps else old.flipped_at
    return Search(
        flipped_at=flipped_at, steps=steps, controls=old.controls | new.controls, bounds=new.bounds or old.bounds
    )


def _extent(steps: list[Step]) -> tuple[int, bool]:
    return len(steps), any(step.nll is not None for step in steps)
