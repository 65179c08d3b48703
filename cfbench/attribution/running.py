"""Running a method over predictions. A failure costs the method that example, and nothing else."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cfbench.attribution.choosing import ChosenMethod
from cfbench.attribution.item import Item
from cfbench.console import progress, warn
from cfbench.digests import keyed_rng
from cfbench.errors import brief
from cfbench.models.batching import cut
from cfbench.predictors.base import Predictor
from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import Cost

# Units in one call of a batched method: enough to fill the device, few enough for progress to show.
UNITS_PER_CALL = {"cpu": 256, "mps": 1024, "cuda": 4096}


@dataclass(frozen=True)
class Attribution:
    scores: np.ndarray | None
    error: str | None = None


def attribute(
    chosen: ChosenMethod, predictor: Predictor, predictions: Sequence[Prediction], seed: int
) -> tuple[list[Attribution], Cost]:
    most_units = UNITS_PER_CALL[predictor.hardware.device.type] if chosen.method.batched else 0
    predictor.tokens_asked.clear()
    started = time.monotonic()
    attributions: list[Attribution] = []
    with progress(f"Attributing with {chosen.label}", len(predictions)) as advance:
        for part in cut(predictions, lambda part: sum(len(p.encoded.units) for p in part) <= most_units):
            attributions += _attribute(chosen, predictor, part, seed)
            advance(len(part))
    asked = predictor.tokens_asked
    cost = Cost(forward_tokens=asked["forward"], backward_tokens=asked["backward"], seconds=time.monotonic() - started)
    if errors := [attribution.error for attribution in attributions if attribution.error]:
        warn(f"{chosen.label} failed on {len(errors)} of {len(predictions)} examples, first with: {errors[0]}")
    return attributions, cost


def _attribute(chosen: ChosenMethod, predictor: Predictor, part: list[Prediction], seed: int) -> list[Attribution]:
    method = chosen.method
    items = [
        Item(p.example.id, p.encoded, predictor, p.target, p.foil, keyed_rng(seed, p.example.id, "method", method.name))
        for p in part
    ]
    asked_before = predictor.tokens_asked.copy()
    # For methods that draw from torch's or NumPy's global generator instead of item.rng.
    global_seed = int(keyed_rng(seed, items[0].id, "global").integers(2**32))
    torch.manual_seed(global_seed)
    np.random.seed(global_seed)
    try:
        answer = method.function(items if method.batched else items[0], **chosen.options)
        return [
            _checked(item, scores) for item, scores in zip(items, answer if method.batched else [answer], strict=True)
        ]
    except Exception as error:
        if len(part) == 1:
            return [Attribution(None, brief(error))]
    finally:
        predictor.forget()
    # One example must not take its batch down with it.
    predictor.tokens_asked = asked_before
    return [attribution for alone in part for attribution in _attribute(chosen, predictor, [alone], seed)]


def _checked(item: Item, answer: Any) -> Attribution:
    scores = np.array(answer.tolist() if isinstance(answer, torch.Tensor) else answer, dtype=np.float64)
    if scores.shape != (len(item.units),):
        return Attribution(None, f"scores of shape {scores.shape} for {len(item.units)} units")
    if not np.isfinite(scores).all():
        return Attribution(None, "a score is not finite")
    return Attribution(scores)
