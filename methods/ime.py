"""IME: sampled Shapley values. The three differ in what replaces a unit."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from cfbench import Item, Passes, method
from cfbench.attribution.item import target_probabilities
from cfbench.attribution.registry import MODELS
from cfbench.methods.lime import TopP

if TYPE_CHECKING:
    from cfbench.attribution.generator import Variant
    from cfbench.predictors.encoding import Row

Samples = Annotated[int, Field(gt=1, le=10_000)]  # a deviation takes two
Extra = Annotated[int, Field(ge=0, le=10_000)]
# Given the items, and for each its subjects (samples,) and their masks (samples, 2, units) of the units to replace:
# for each item and sample, the row with the subject kept and the row with it replaced.
Replacer = Callable[[list[Item], list[np.ndarray], list[np.ndarray]], list[list[list["Row"]]]]


def _from_donors(items: list[Item], subjects: list[np.ndarray], masks: list[np.ndarray]) -> list[list[list["Row"]]]:
    return list(map(items[0].donors.lend, items, subjects, masks))


def _from_generator(
    top_p: float, unique: bool, items: list[Item], subjects: list[np.ndarray], masks: list[np.ndarray]
) -> list[list[list["Row"]]]:
    variants = items[0].generator.fill(items, [own[:, 1] for own in masks], top_p, unique, subjects)
    return list(map(_spliced, items, variants, masks))


def _from_variants(items: list[Item], count: int, top_p: float, unique: bool) -> Replacer:
    pools = items[0].generator.fill(items, [np.ones((count, len(item.units)), bool) for item in items], top_p, unique)

    def replace(items: list[Item], _: list[np.ndarray], masks: list[np.ndarray]) -> list[list[list["Row"]]]:
        return [
            _spliced(item, [pool[i] for i in item.rng.integers(count, size=len(own))], own)
            for item, pool, own in zip(items, pools, masks, strict=True)
        ]

    return replace


def _spliced(item: Item, variants: list["Variant"], masks: np.ndarray) -> list[list["Row"]]:
    pairs = zip(variants, masks, strict=True)
    return [[item.predictor.row_of(variant.fields(mask)) for mask in own] for variant, own in pairs]


def _one_sample(items: list[Item], replacer: Replacer) -> list["Row"]:
    subjects = [item.rng.integers(len(item.units), size=1) for item in items]
    return [replaced for ((_, replaced),) in replacer(items, subjects, list(map(draw_masks, items, subjects)))]


def _passes(units: int, samples: int, extra: int, generator: str = "", variants: int = 0, **_: object) -> Passes:
    drawn = (samples + extra) * units
    return Passes(scores=2 * drawn, alike=0.25, fills=variants * units or drawn * units // 2 * bool(generator))


@method(
    "ime",
    batched=True,
    passes=_passes,
    uses="donors",
    perturbs=partial(_one_sample, replacer=_from_donors),
    citation="Štrumbelj and Kononenko 2010",
    predictors=MODELS,
)
def ime(items: list[Item], samples: Samples = 10, extra: Extra = 10) -> list[np.ndarray]:
    """Sampled Shapley values of the target's probability, with tokens from training texts."""
    return estimate(items, _from_donors, samples, extra)


@method(
    "ime-ilm",
    batched=True,
    passes=_passes,
    uses="generator",
    citation="Klemen 2021",
    predictors=MODELS,
    perturbs=partial(_one_sample, replacer=partial(_from_generator, 0, True)),
)
def ime_ilm(
    items: list[Item],
    samples: Samples = 10,
    extra: Extra = 10,
    generator: str = "mlm",
    top_p: TopP = 0.95,
    unique: bool = False,
) -> list[np.ndarray]:
    """IME in which a generator fills the replaced units of each sample."""
    return estimate(items, partial(_from_generator, top_p, unique), samples, extra)


@method(
    "ime-elm",
    batched=True,
    passes=_passes,
    uses="generator",
    citation="Klemen 2021",
    predictors=MODELS,
    perturbs=lambda items: _one_sample(items, _from_variants(items, 1, 0, True)),
)
def ime_elm(
    items: list[Item],
    samples: Samples = 10,
    extra: Extra = 10,
    generator: str = "mlm",
    variants: Annotated[int, Field(gt=0, le=10_000)] = 100,
    top_p: TopP = 0.95,
    unique: bool = False,
) -> list[np.ndarray]:
    """IME whose donors are variants of the text that a generator made beforehand."""
    return estimate(items, _from_variants(items, variants, top_p, unique), samples, extra)


def estimate(items: list[Item], replacer: Replacer, samples: int, extra: int) -> list[np.ndarray]:
    """`samples` for every unit, then `extra` for each on average, going where the estimates are least sure."""
    first = _differences(items, replacer, [np.full(len(item.units), samples) for item in items])
    counts = [allocate(np.std(own, axis=1, ddof=1), extra * len(own)) for own in first]
    second = _differences(items, replacer, counts) if extra else [[np.zeros(0)] * len(own) for own in first]
    return [
        np.array([np.concatenate(both).mean() for both in zip(*pair, strict=True)])
        for pair in zip(first, second, strict=True)
    ]


def allocate(deviations: np.ndarray, budget: int) -> np.ndarray:
    """In proportion to the standard deviations, which gives the least summed variance. It adds up to `budget`."""
    shares = np.cumsum(deviations if deviations.sum() > 0 else np.ones(len(deviations)))
    return np.diff(np.rint(budget * shares / shares[-1]).astype(int), prepend=0)


def draw_masks(item: Item, subjects: np.ndarray) -> np.ndarray:
    """(samples, 2, units): the units after the subject in a random order, then those and the subject itself."""
    ranks = item.rng.permuted(np.tile(np.arange(len(item.units)), (len(subjects), 1)), axis=1)
    own = np.take_along_axis(ranks, subjects[:, None], axis=1)
    return np.stack([ranks > own, ranks >= own], axis=1)


def _differences(items: list[Item], replacer: Replacer, counts: list[np.ndarray]) -> list[list[np.ndarray]]:
    """For each item and unit, so many samples of what keeping it adds to the target's probability."""
    subjects = [np.repeat(np.arange(len(own)), own) for own in counts]
    pairs = replacer(items, subjects, list(map(draw_masks, items, subjects)))
    values = target_probabilities(items, list(map(_worth_scoring, items, pairs)))
    return [np.split(own[::2] - own[1::2], np.cumsum(sizes)[:-1]) for own, sizes in zip(values, counts, strict=True)]


def _worth_scoring(item: Item, pairs: list[list["Row"]]) -> list["Row"]:
    """Two equal rows differ by zero whatever they say, so the original stands for them all, and is computed once."""
    return [item.encoded.row if pair[0] == pair[1] else row for pair in pairs for row in pair]
