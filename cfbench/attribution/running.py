"""Running methods over predictions. When a method fails on an example, the others still run."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from cfbench.attribution.choosing import ChosenMethod
from cfbench.attribution.guard import MODEL_CHANGED, ModelGuard
from cfbench.attribution.item import REPLACED, Item
from cfbench.core.console import activity
from cfbench.core.digests import keyed_rng
from cfbench.core.errors import brief
from cfbench.predictors.base import Predictor
from cfbench.predictors.predictions import Prediction

Resources = Mapping[str, Any]  # the donors and generators, by label


class Attribution(NamedTuple):
    scores: list[float] | None
    error: str | None
    raised: bool  # an exception may have a passing cause, so it is never stored
    forward_tokens: int
    backward_tokens: int
    seconds: float
    generator_tokens: int = 0
    replacements: Sequence[str] = ()  # the token strategies that the method itself used

    @property
    def changed_the_model(self) -> bool:
        return bool(self.error and self.error.startswith(MODEL_CHANGED))


def attribute(
    wanted: Sequence[tuple[Prediction, ChosenMethod]],
    predictor: Predictor,
    seed: int,
    resources: Resources | None = None,
    guard: ModelGuard | None = None,
) -> list[Attribution]:
    """One method at a time, each over all its predictions. Raises `ModelChanged` if one leaves the model changed."""
    guard = guard or ModelGuard(predictor)
    shared: dict[str, dict[str, Any]] = {prediction.example.id: {} for prediction, _ in wanted}
    found: dict[int, Attribution] = {}
    for chosen in {chosen.label: chosen for _, chosen in wanted}.values():
        own = [i for i, (_, asked) in enumerate(wanted) if asked.label == chosen.label]
        # Only built-in methods share gradients: another one might compute them on a patched model, or change them.
        common = shared if chosen.is_built_in else {}
        items_of = partial(
            make_items, chosen=chosen, predictor=predictor, seed=seed, resources=resources or {}, shared=common
        )
        with nullcontext() if chosen.is_built_in else guard.watching_method(chosen.label):
            for part in [own] if chosen.method.batched else [[i] for i in own]:
                predictions = [wanted[i][0] for i in part]
                found.update(zip(part, _attribute(chosen, predictions, items_of, seed, guard), strict=True))
    return [found[i] for i in range(len(wanted))]


def make_items(
    predictions: Sequence[Prediction],
    chosen: ChosenMethod,
    predictor: Predictor,
    seed: int,
    resources: Resources,
    shared: Mapping[str, dict[str, Any]],
) -> list[Item]:
    items = []
    for example, encoded, target, foil, _ in predictions:
        rng, resource = (
            keyed_rng(seed, example.id, "method", chosen.method.name),
            chosen.resource and resources[chosen.resource],
        )
        encoded = encoded if chosen.is_built_in else deepcopy(encoded)  # or it could change the others' example
        items.append(Item(example.id, encoded, predictor, target, foil, rng, shared.get(example.id, {}), resource))
    return items


def seed_globally(seed: int, example_id: str) -> None:
    """For methods that draw from torch's or NumPy's global generator instead of item.rng."""
    global_seed = int(keyed_rng(seed, example_id, "global").integers(2**32))
    torch.manual_seed(global_seed)
    np.random.seed(global_seed)


def answers(chosen: ChosenMethod, items: list[Item]) -> list[tuple[list[float] | None, str | None]]:
    """From one call: each item's scores, or what is wrong with them."""
    method = chosen.method
    with activity(f"the method {chosen.label}"):
        answer = method.function(items if method.batched else items[0], **chosen.options)
    return [_checked(*pair) for pair in zip(items, answer if method.batched else [answer], strict=True)]


def _attribute(
    chosen: ChosenMethod,
    part: list[Prediction],
    items_of: Callable[[list[Prediction]], list[Item]],
    seed: int,
    guard: ModelGuard,
) -> list[Attribution]:
    items = items_of(part)
    predictor = items[0].predictor
    seed_globally(seed, items[0].id)
    predictor.usage.clear()
    with guard.watching_call(chosen.label):
        started, raised = time.monotonic(), False
        try:
            found = answers(chosen, items)
        except (Exception, SystemExit) as error:
            found, raised = [(None, brief(error))] * len(items), True
        costs = _costs(items, predictor, time.monotonic() - started)
    if raised and len(part) > 1:  # one example must not take its batch down with it
        return [attribution for alone in part for attribution in _attribute(chosen, [alone], items_of, seed, guard)]
    return [Attribution(scores, error, raised, *cost) for (scores, error), cost in zip(found, costs, strict=True)]


def _checked(item: Item, answer: Any) -> tuple[list[float] | None, str | None]:
    scores = np.array(answer.tolist() if isinstance(answer, torch.Tensor) else answer, dtype=np.float64)
    if scores.shape != (len(item.units),):
        return None, f"scores of shape {scores.shape} for {len(item.units)} units"
    if not np.isfinite(scores).all():
        return None, "a score is not finite"
    return scores.tolist(), None


def _costs(items: list[Item], predictor: Predictor, seconds: float) -> list[tuple[int, int, float, int, list[str]]]:
    """Each item's costs, in the order of `Attribution`. The call's time is shared in proportion to tokens."""
    own = [predictor.usage.pop(id(item.encoded), Counter()) for item in items]
    unowned: Counter[str] = sum(predictor.usage.values(), Counter())
    for i, asked in enumerate(own):
        asked.update({kind: (tokens + i) // len(own) for kind, tokens in unowned.items()})
    weights = np.array([1 + asked["forward"] + asked["backward"] + asked["generator"] for asked in own])
    return [
        (
            asked["forward"],
            asked["backward"],
            float(seconds * share + asked["microseconds saved"] / 1e6),
            asked["generator"],
            sorted(kind.removeprefix(REPLACED) for kind in asked if kind.startswith(REPLACED)),
        )
        for asked, share in zip(own, weights / weights.sum(), strict=True)
    ]
