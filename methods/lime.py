"""Two forms of LIME by Klemen (2021): with the pad token for removed units, and with a generator that fills them.

The options of `lime` also give the original by Ribeiro, Singh and Guestrin (2016).
"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from cfbench import Item, Passes, method
from cfbench.attribution import TopP, replaced_rows, target_values

if TYPE_CHECKING:
    from cfbench.attribution import Row

Samples = Annotated[int, Field(gt=1, le=100_000)]


def _filled(items: list[Item], keeps: list[np.ndarray], top_p: float, unique: bool) -> list[list["Row"]]:
    """Build a row for each keep-mask, in which the generator has filled the removed units."""
    variants = items[0].generator.fill(items, [~keep for keep in keeps], top_p, unique)
    return [[items[0].predictor.row_of(variant.fields()) for variant in group] for group in variants]


def _one_padded(items: list[Item]) -> list["Row"]:
    return [row for (row,) in replaced_rows(items, [draw_keeps(item, 1) for item in items], "pad")]


def _one_filled(items: list[Item]) -> list["Row"]:
    return [row for (row,) in _filled(items, [draw_keeps(item, 1) for item in items], top_p=0, unique=True)]


@method(
    "lime",
    batched=True,
    passes=lambda units, samples, **_: Passes(scores=samples),
    perturbs=_one_padded,
    citation="Klemen 2021",
)
def lime(
    items: list[Item],
    samples: Samples = 100,
    removal: Literal["pad", "erase"] = "pad",
    width: Annotated[float, Field(ge=0.05, le=100)] = 1.0,
) -> list[np.ndarray]:
    """Klemen's variant of LIME (Ribeiro et al. 2016), of the target's probability.

    Without labels: Klemen's variant of LIME (Ribeiro et al. 2016), of the margin.
    """
    keeps = [draw_keeps(item, samples) for item in items]
    return list(map(partial(regress, width=width), keeps, target_values(items, replaced_rows(items, keeps, removal))))


@method(
    "lime-lm",
    batched=True,
    passes=lambda units, samples, **_: Passes(scores=samples, fills=samples * units // 2),
    uses="generator",
    perturbs=_one_filled,
    citation="Klemen 2021",
    needs="tokens",
)
def lime_lm(
    items: list[Item], samples: Samples = 100, generator: str = "mlm", top_p: TopP = 0.95, unique: bool = True
) -> list[np.ndarray]:
    """LIME in which a generator fills the removed units, never with the original token."""
    keeps = [draw_keeps(item, samples) for item in items]
    return list(map(regress, keeps, target_values(items, _filled(items, keeps, top_p, unique))))


def draw_keeps(item: Item, samples: int) -> np.ndarray:
    """Draw keep-masks (samples, units). The number of removed units is uniform from one to all."""
    units = len(item.units)
    removed = item.rng.integers(1, units, size=samples, endpoint=True)
    return item.rng.permuted(np.arange(units) >= removed[:, None], axis=1)


def regress(keeps: np.ndarray, values: np.ndarray, width: float = 1.0) -> np.ndarray:
    """Fit a ridge regression that gives more weight to samples near the original, and return its coefficients."""
    from sklearn.linear_model import Ridge

    distances = 1 - np.sqrt(keeps.mean(axis=1))  # the cosine distance from all ones
    weights = np.sqrt(np.exp(-((distances / width) ** 2)))
    return Ridge(alpha=1).fit(keeps.astype(float), values, sample_weight=weights).coef_
