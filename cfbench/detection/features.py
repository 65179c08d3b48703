"""The predictor's features of texts as they are, and as a method or a strategy would perturb them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cfbench.attribution.choosing import ChosenMethod
from cfbench.cache import keys
from cfbench.cache.vectors import unpack
from cfbench.console import progress
from cfbench.digests import keyed_rng
from cfbench.execution.roster import PREDICTOR
from cfbench.execution.supply import Ask
from cfbench.execution.workshop import Workshop
from cfbench.pipeline import Run
from cfbench.predictors.encoding import Row
from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import LEVELS
from cfbench.strategies.replacing import Selection
from cfbench.strategies.selection import select
from cfbench.text import Fields


class Embedded(NamedTuple):
    features: np.ndarray  # (texts, width)
    unchanged: float  # the share that are the original


def of_originals(run: Run, predictions: Sequence[Prediction]) -> Embedded:
    return _embedded(run, predictions, [prediction.encoded.row for prediction in predictions])


def of_method(run: Run, predictions: Sequence[Prediction], method: ChosenMethod) -> Embedded:
    if method.aid:
        run.roster.folder(method.aid)
    asks = []
    for prediction in predictions:
        key, tokens = keys.key("perturbation", run.supply.key(prediction, method)), len(prediction.encoded.row.ids)
        passes = tokens if method.generator else 1
        asks.append(Ask(key, method.method.name, (prediction, method.label), passes * tokens, aid=method.aid))
    with progress(f"Perturbing as {method.label}") as advance:
        rows = run.supply.obtain("perturbation", asks, PREDICTOR, Workshop.perturb, advance)
    return _embedded(run, predictions, [Row(*map(tuple, row)) for row in rows])


def of_strategy(run: Run, predictions: Sequence[Prediction], label: str) -> Embedded:
    """Random units at a random level, the same for every strategy."""
    selections = []
    for prediction in predictions:
        rng = keyed_rng(run.plan.method_seed, prediction.example.id, "detection")
        units = select(rng.permutation(len(prediction.encoded.units)).tolist(), int(rng.choice(LEVELS)))
        selections.append(Selection(prediction, units, label))
    if not run.plan.strategies[label]:
        return _embedded(run, predictions, selections)
    run.roster.folder(label)
    with progress(f"Editing with {label}") as advance:
        edits = run.supply.edits(selections, advance)
    return _embedded(run, predictions, [edits[i] for i in range(len(selections))])


def _embedded(run: Run, predictions: Sequence[Prediction], changes: Sequence[Row | Selection | Fields]) -> Embedded:
    predictor = run.roster.key(PREDICTOR)
    asks = []
    for prediction, change in zip(predictions, changes, strict=True):
        name = [prediction.example.id, change.units, change.strategy] if isinstance(change, Selection) else change
        asks.append(Ask(keys.key("features", predictor, name), "", change, len(prediction.encoded.row.ids)))
    packed = run.supply.obtain("features", asks, PREDICTOR, Workshop.embed)
    same = [change in (p.encoded.row, p.encoded.fields) for p, change in zip(predictions, changes, strict=True)]
    return Embedded(np.stack(list(map(unpack, packed))), float(np.mean(same)))
