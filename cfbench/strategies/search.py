"""The flip search: replace more and more of the top units until the foil overtakes the target."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cfbench.names import ALONE, PLACEBO, REVERSED, TOWARD_FOIL, TOWARD_TARGET
from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import LEVELS, Step, Walk
from cfbench.strategies.replacing import Outcome, Selection
from cfbench.strategies.selection import select

Attempt = Callable[[list[Selection]], Sequence[Outcome | None]]


class Trial(NamedTuple):
    """One ranking of one example's units, under one strategy."""

    prediction: Prediction
    ranking: list[int] | None  # None where the method failed
    strategy: str
    control: str = ""
    wants_nll: bool = False
    passes_flips: bool = False  # whether it goes on to the last level

    @property
    def levels(self) -> Sequence[int]:
        return LEVELS[-1:] if self.control in (TOWARD_FOIL, TOWARD_TARGET) else LEVELS

    def selection(self, percent: int) -> Selection:
        ranking = self.ranking or []
        units = select(ranking[::-1] if self.control == REVERSED else ranking, percent)
        if self.control == ALONE:
            units = tuple(sorted(set(ranking) - set(units)))
        return Selection(
            self.prediction, units, self.strategy, self.control in (PLACEBO, TOWARD_TARGET), self.wants_nll
        )


def search_flips(trials: Sequence[Trial], attempt: Attempt) -> list[Walk]:
    """One call of `attempt` for each level. A search that gets no outcome stops short."""
    walks = [Walk() for _ in trials]
    going = [i for i, trial in enumerate(trials) if trial.ranking is not None]
    # Methods often agree on the top units, and so do the levels of a short text.
    known: dict[tuple[object, ...], Outcome | None] = {}
    for percent in LEVELS:
        due = {i: trials[i].selection(percent) for i in going if percent in trials[i].levels}
        new = {selection.name: selection for selection in due.values() if selection.name not in known}
        known.update(zip(new, attempt(list(new.values())), strict=True))
        ended = set()
        for i, selection in due.items():
            if found := known[selection.name]:
                walks[i].add(Step(percent=percent, selected=list(selection.units), **found._asdict()))
            if not found or (walks[i].flipped_at and not trials[i].passes_flips):
                ended.add(i)
        going = [i for i in going if i not in ended]
    return walks
