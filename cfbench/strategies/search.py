"""The flip search: replace more and more of the top units until the foil overtakes the target."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import LEVELS, Search, Step
from cfbench.strategies.replacing import Outcome, Selection
from cfbench.strategies.selection import select


class Trial(NamedTuple):
    """One method's answer on one example, under one strategy."""

    prediction: Prediction
    ranking: list[int] | None  # None where the method failed
    strategy: str


def search_flips(
    trials: Sequence[Trial], attempt: Callable[[list[Selection]], Sequence[Outcome | None]], all_levels: bool
) -> list[Search]:
    """One call of `attempt` for each level. A search that gets no outcome stops short."""
    searches = [Search() for _ in trials]
    going = [i for i, trial in enumerate(trials) if trial.ranking is not None]
    # Methods often agree on the top units, and so do the levels of a short text.
    known: dict[tuple[str, tuple[int, ...], str], Outcome | None] = {}
    for percent in LEVELS:
        names, new = [], {}
        for prediction, ranking, strategy in (trials[i] for i in going):
            units = select(ranking or [], percent)
            names.append((prediction.example.id, units, strategy))
            if names[-1] not in known:
                new[names[-1]] = Selection(prediction, units, strategy)
        known.update(zip(new, attempt(list(new.values())), strict=True))
        answered, going = going, []
        for i, name in zip(answered, names, strict=True):
            if found := known[name]:
                searches[i].add(Step(percent=percent, selected=list(name[1]), **found._asdict()))
                going += [i] if all_levels or searches[i].flipped_at is None else []
    return searches
