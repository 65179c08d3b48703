"""Greedy searches, which ask the predictor which units to take: the oracle, and the best and worst orders for AOPC.

Each search is a generator that yields sets of units to replace and is sent their outcomes, so that many share a batch.
"""

import math
from collections.abc import Generator, Iterable, Sequence
from typing import Any, TypeVar

from cfbench.config.profile import EditorSpec
from cfbench.core.limits import chunked
from cfbench.core.selection import DEFAULT_LEVELS, Levels
from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import ORACLE, Bounds, Step, Trajectory
from cfbench.run.plan import Plan
from cfbench.run.search import GetOutcomes, Outcome, Selection

R = TypeVar("R")
Units = tuple[int, ...]
GreedySearch = Generator[list[tuple[Units, int]], list[Outcome], R]  # it yields pairs of units and a `draw`
MOST_ROUNDS = 3  # for a level. Where it adds more units than that, a round takes several at once
HELD_UNITS = 2**19  # in all the texts that one search asks for at once
BOUNDS = "bounds"


def greedy_searches(plan: Plan, strategy: str) -> list[str]:
    """Name the kinds of greedy search that the plan asks for under this strategy."""
    kinds = [ORACLE] if ORACLE in plan.settings.controls else []
    return [*kinds, BOUNDS] if plan.settings.naopc and not plan.strategies[strategy] else kinds


def run_searches(
    plan: Plan, kind: str, strategy: str, predictions: Sequence[Prediction], get_outcomes: GetOutcomes
) -> list[Any]:
    """Return the oracle's trajectory, or the AOPC bounds, for each prediction."""
    searches: list[tuple[Prediction, str, GreedySearch[Any]]] = []
    for prediction in predictions:
        units = len(prediction.encoded.units)
        if kind == ORACLE:
            search = oracle(units, plan.levels, plan.strategies[strategy], plan.is_by_drop(strategy))
            searches.append((prediction, strategy, search))
        else:
            bounds = aopc_bounds(units, prediction.probability, plan.settings.beams, plan.levels)
            searches.append((prediction, strategy, bounds))
    return run_together(searches, get_outcomes)


def run_together(
    searches: Sequence[tuple[Prediction, str, GreedySearch[R]]], get_outcomes: GetOutcomes
) -> list[R | None]:
    """Advance all searches in rounds. Return each one's answer, or None where an outcome was missing."""
    answers: list[R | None] = [None] * len(searches)
    replies: dict[int, Any] = dict.fromkeys(range(len(searches)))
    while replies:
        requested: dict[int, list[Selection]] = {}
        for i, reply in replies.items():
            prediction, strategy, search = searches[i]
            try:
                requested[i] = [Selection(prediction, units, strategy, draw=draw) for units, draw in search.send(reply)]
            except StopIteration as end:
                answers[i] = end.value
        outcomes = iter(get_outcomes([selection for selections in requested.values() for selection in selections]))
        replies = {i: [next(outcomes) for _ in selections] for i, selections in requested.items()}
        replies = {i: reply for i, reply in replies.items() if all(reply)}
    return answers


def _in_parts(units: int, selections: Iterable[Units], draw: int = 0) -> GreedySearch[list[Outcome]]:
    """Try many selections of a text with so many units. To save memory, the outcomes lack the edited texts."""
    outcomes: list[Outcome] = []
    for part in chunked(selections, lambda _: units, HELD_UNITS):
        outcomes += [outcome._replace(fields={}) for outcome in (yield [(one, draw) for one in part])]
    return outcomes


def oracle(
    units: int, levels: Levels = DEFAULT_LEVELS, editor: EditorSpec | None = None, by_drop: bool = False
) -> GreedySearch[Trajectory]:
    """Add the unit that lowers the margin most, again and again. Each level tries the edits that it is scored with.

    For a ranking `by_drop` it goes through all levels, and otherwise it stops at the first flip. An answer can be lost
    at a higher log-probability than one at which it is kept, so units that lose it then come first.
    """
    trajectory = Trajectory()
    chosen: Units = ()
    for number, (level, size) in enumerate(zip(levels.values, levels.sizes(units), strict=True)):
        draws = editor.draws(number) if editor else (0,)
        for count in _rounds(len(chosen), size):
            others = [unit for unit in range(units) if unit not in chosen]
            tried = yield from _in_parts(units, (_joined(chosen, [unit]) for unit in others), draws[0])
            margins = [
                (by_drop or not one.answer_lost, math.inf if one.margin is None else one.margin) for one in tried
            ]
            best = [unit for _, unit in sorted(zip(margins, others, strict=True))]
            if not by_drop:  # most levels flip with the best few taken together, which saves their other rounds
                guess = _joined(chosen, best[: size - len(chosen)])
                (guessed,) = yield [(guess, draws[0])]
                if Step(percent=level, selected=[], **guessed._asdict()).flipped:
                    chosen = guess
                    break
            chosen = _joined(chosen, best[:count])
        found = yield [(chosen, draw) for draw in draws]
        trajectory.add(*(Step(percent=level, selected=list(chosen), **one._asdict()) for one in found))
        if trajectory.flipped_at and not by_drop:
            break
    return trajectory


def aopc_bounds(units: int, probability: float, beams: int, levels: Levels = DEFAULT_LEVELS) -> GreedySearch[Bounds]:
    """The lowest and highest AOPC that a beam search over orders finds (Edin et al. 2024)."""
    found = []
    for alone in (False, True):
        for sign in (-1, 1):
            found.append(sign * (yield from _highest_aopc(units, levels.sizes(units), probability, beams, alone, sign)))
    return Bounds(comprehensiveness=(found[0], found[1]), sufficiency=(found[2], found[3]))


def _highest_aopc(
    units: int, sizes: list[int], probability: float, beams: int, alone: bool, sign: int
) -> GreedySearch[float]:
    """Of the AOPC times `sign`. With `alone`, all but an order's top units are replaced."""
    totals: dict[Units, float] = {(): 0.0}  # the beam: top units, with the sum of their falls at the levels so far

    def falls(tops: Iterable[Units]) -> GreedySearch[list[float]]:
        selections = (tuple(sorted(set(range(units)) - set(top))) if alone else top for top in tops)
        tried = yield from _in_parts(units, selections)
        return [0 if one.probability is None else sign * (probability - one.probability) for one in tried]

    for start, end in zip([0, *sizes], sizes, strict=False):
        for count in _rounds(start, end):
            additions = {top: sorted(set(range(units)) - set(top)) for top in totals}
            added = iter((yield from falls(_joined(top, [unit]) for top in totals for unit in additions[top])))
            grown: dict[Units, float] = {}
            for top, total in totals.items():
                best = [unit for _, unit in sorted((-next(added), unit) for unit in additions[top])]
                for last in best[count - 1 :][:beams]:
                    longer = _joined(top, [*best[: count - 1], last])
                    grown[longer] = max(total, grown.get(longer, -math.inf))
            fall = dict(zip(grown, (yield from falls(grown)), strict=True))
            kept = sorted((-(total + fall[top]), top) for top, total in grown.items())[:beams]
            levels = sizes.count(len(kept[0][1]))
            totals = {top: grown[top] + levels * fall[top] for _, top in kept}
    return max(totals.values()) / len(sizes)


def expected_tries(plan: Plan, kind: str, strategy: str, units: int) -> float:
    """Estimate the selections of one search. An oracle that stops at a flip mostly ends within its first level."""
    sizes = plan.levels.sizes(units)
    if kind == ORACLE:
        return _tries(units, sizes if plan.is_by_drop(strategy) else sizes[:1])
    return 3.2 * plan.settings.beams * _tries(units, sizes)  # four beam searches, which share their first rounds


def _tries(units: int, sizes: list[int]) -> int:
    return sum(len(_rounds(start, end)) * (units - start) for start, end in zip([0, *sizes], sizes, strict=False))


def _rounds(start: int, end: int) -> list[int]:
    """How many units each round adds."""
    rounds = min(MOST_ROUNDS, end - start)
    return [(end - start + i) // rounds for i in range(rounds)]


def _joined(units: Units, more: Sequence[int]) -> Units:
    return tuple(sorted((*units, *more)))
