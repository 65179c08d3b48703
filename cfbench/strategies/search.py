"""The flip search: replace more and more of the top units until the foil overtakes the target."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cfbench.console import progress
from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import LEVELS, Search, Step
from cfbench.strategies.replacing import Selection, Strategy
from cfbench.strategies.selection import select

TRIALS_AT_ONCE = 256


class Trial(NamedTuple):
    """One method's answer on one example."""

    prediction: Prediction
    ranking: list[int] | None  # None where the method failed


def search_flips(strategy: Strategy, trials: Sequence[Trial], all_levels: bool, description: str) -> list[Search]:
    searches = [Search() for _ in trials]
    going = [(trial.prediction, trial.ranking, search) for trial, search in zip(trials, searches, strict=True)]
    pending = [(prediction, ranking, search) for prediction, ranking, search in going if ranking is not None]
    # Methods often agree on the top units, and so do the levels of a short text.
    known: dict[tuple[str, tuple[int, ...]], Step] = {}
    with progress(description, len(pending) * len(LEVELS)) as advance:
        for done, percent in enumerate(LEVELS, start=1):
            for first in range(0, len(pending), TRIALS_AT_ONCE):
                part = pending[first : first + TRIALS_AT_ONCE]
                selections = [Selection(prediction, select(ranking, percent)) for prediction, ranking, _ in part]
                keys = [(selection.prediction.example.id, selection.units) for selection in selections]
                new = {key: selection for key, selection in zip(keys, selections, strict=True) if key not in known}
                known.update(zip(new, _try(strategy, list(new.values()), percent), strict=True))
                for key, (_, _, search) in zip(keys, part, strict=True):
                    search.add(known[key].model_copy(update={"percent": percent}))
                advance(len(part))
            if not all_levels:
                unflipped = [entry for entry in pending if entry[2].flipped_at is None]
                advance((len(pending) - len(unflipped)) * (len(LEVELS) - done))
                pending = unflipped
    return searches


def _try(strategy: Strategy, selections: list[Selection], percent: int) -> list[Step]:
    predictor = strategy.predictor
    replacements = strategy.replace(selections)
    # An edit can outgrow the window. Cutting it short would hide words that nobody selected.
    rows = [replacement.row for replacement in replacements if len(replacement.row.ids) <= predictor.window]
    scores = dict(zip(rows, predictor.scores(rows), strict=True))
    steps = []
    for (prediction, selected), (fields, row, kept) in zip(selections, replacements, strict=True):
        lead = float(scores[row][prediction.target] - scores[row][prediction.foil]) if row in scores else math.nan
        margin = lead if math.isfinite(lead) else None
        steps.append(Step(percent=percent, selected=list(selected), fields=fields, margin=margin, kept_unselected=kept))
    return steps
