"""The flip search: replace more and more of the top units until the foil overtakes the target."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from cfbench.attribution.choosing import ChosenMethod
from cfbench.core.digests import keyed_rng
from cfbench.core.selection import LEVELS, select
from cfbench.core.text import Fields, keeps_unselected, splice
from cfbench.predictors.predictions import Prediction, probability_of
from cfbench.results.schema import ALONE, PLACEBO, REVERSED, TOWARD_FOIL, TOWARD_TARGET, Step, Trajectory
from cfbench.run.plan import Plan

FITNESS_EXAMPLES = 50  # the first of the sample
Ranked = tuple[ChosenMethod, list[int] | None]  # a method, and its ranking unless it failed


class Selection(NamedTuple):
    prediction: Prediction
    units: tuple[int, ...]
    strategy: str
    is_placebo: bool = False  # the editor is steered toward the target
    wants_nll: bool = False

    @property
    def name(self) -> tuple[object, ...]:
        return self.prediction.example.id, *self[1:]

    @property
    def keep(self) -> list[bool]:
        gone = set(self.units)
        return [i not in gone for i in range(len(self.prediction.encoded.units))]

    @property
    def text_tokens(self) -> list[int]:
        """Where the text's tokens are in the row that a token strategy makes."""
        encoded = self.prediction.encoded
        if self.strategy != "erase":
            return encoded.text_tokens
        gone = sorted(position for unit in self.units for position in encoded.unit_tokens[unit])
        return [position - bisect_left(gone, position) for position in sorted(set(encoded.text_tokens) - set(gone))]


class Outcome(NamedTuple):
    fields: Fields
    margin: float | None
    probability: float | None
    kept_unselected: bool
    unchanged: bool
    nll: float | None


def outcome(selection: Selection, fields: Fields, scores: Sequence[float], is_edit: bool, nll: float | None) -> Outcome:
    """`scores` is empty where the predictor could not take the edit."""
    _, encoded, target, foil, _ = selection.prediction
    kept = not is_edit or keeps_unselected(encoded.fields, fields, [encoded.units[i] for i in selection.units])
    unchanged = is_edit and fields == encoded.fields
    if not (scores and all(map(math.isfinite, scores))):
        return Outcome(fields, None, None, kept, unchanged, nll)
    return Outcome(fields, scores[target] - scores[foil], probability_of(target, scores), kept, unchanged, nll)


def shown_fields(selection: Selection, spellings: Mapping[str, str]) -> Fields:
    """What a token strategy did, for people to read. The model gets ids, never this text."""
    encoded = selection.prediction.encoded
    if selection.strategy == "att-zero":
        return encoded.fields
    shown = {}
    for field, text in encoded.fields.items():
        own = [i for i in selection.units if encoded.units[i].field == field]
        spans = [(encoded.units[i].start, encoded.units[i].end) for i in own]
        shown[field] = splice(
            text, spans, [spellings.get(selection.strategy, "") * len(encoded.unit_tokens[i]) for i in own]
        )
    return shown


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


def search_flips(trials: Sequence[Trial], attempt: Attempt) -> list[Trajectory]:
    """One call of `attempt` for each level. A search that gets no outcome stops short."""
    walks = [Trajectory() for _ in trials]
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


class Kind(NamedTuple):
    """What a trial is, apart from its example, ranking and strategy."""

    control: str
    wants_nll: bool
    passes_flips: bool


def example_trials(
    plan: Plan, prediction: Prediction, rankings: Sequence[Ranked], strategy: str, is_checked: bool, nll: bool
) -> Iterator[Trial]:
    """`is_checked` says whether it is one of the first examples, and `nll` whether the predictor has likelihoods."""
    for method, ranking in rankings:
        yield from (Trial(prediction, ranking, strategy, *kind) for kind in method_kinds(plan, method, strategy))
    if is_checked and checks_fitness(plan, strategy):
        # The same random units, rewritten toward each label. No method has a say in them, so all share these.
        rng = keyed_rng(plan.settings.seed, prediction.example.id, "fitness")
        shuffled = rng.permutation(len(prediction.encoded.units)).tolist()
        yield Trial(prediction, shuffled, strategy, TOWARD_FOIL, nll)
        yield Trial(prediction, shuffled, strategy, TOWARD_TARGET)


def method_kinds(plan: Plan, method: ChosenMethod, strategy: str) -> list[Kind]:
    """A method's own search, then its controls."""
    is_editor, asked = plan.strategies[strategy] is not None, plan.settings.controls
    controls = {
        PLACEBO: is_editor and PLACEBO in asked,
        REVERSED: REVERSED in asked,
        ALONE: plan.wants_aopc and not is_editor,
    }
    own = Kind("", plan.wants_ood(method), plan.wants_all_levels(method))
    return [own, *(Kind(control, False, control == ALONE) for control, is_wanted in controls.items() if is_wanted)]


def checks_fitness(plan: Plan, strategy: str) -> bool:
    return plan.settings.fitness and plan.strategies[strategy] is not None
