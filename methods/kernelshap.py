"""KernelSHAP: Shapley values as a regression over coalitions of units."""

from math import comb
from typing import Annotated

import numpy as np
from pydantic import Field

from cfbench import Item, Passes, method
from cfbench.attribution import coalitions, log_probabilities, score_all, target_minus_foil

Samples = Annotated[int, Field(gt=0, le=100_000)]
EXTRA = 32  # samples beyond two for each unit. Lundberg and Lee's package has 2,048
MOST_DENSE_UNITS = 1024  # above this, the matrix of all coalitions would take too much memory
ORDERS, PAIRS_AT_ONCE, MOST_ITERATIONS = 16, 128, 300  # for such texts. More iterations mostly fit the noise


def _sample_count(units: int, samples: int | None, extra: int) -> int:
    return samples or 2 * units + extra


def _passes(units: int, samples: int | None, extra: int) -> Passes:
    # Many coalitions hold just one unit or lack just one, so they share long prefixes. A long text has fewer of those,
    # and its other coalitions differ within a few tokens.
    return Passes(scores=min(2**units, 2 + _sample_count(units, samples, extra)), alike=1.5 / (4 + units**0.5 / 4))


@method("kernelshap", batched=True, passes=_passes, citation="Kamahi and Yaghoobzadeh 2024")
def kernelshap(items: list[Item], samples: Samples | None = None, extra: Samples = EXTRA) -> list[np.ndarray]:
    """A variant of KernelSHAP (Lundberg and Lee 2017) for the target's minus the foil's log-probability.

    Without labels: KernelSHAP (Lundberg and Lee 2017) of the margin, from 2n + extra samples for n units.
    """
    found = shapley_values(items, samples, extra)
    return [target_minus_foil(values) if items[0].decision == "label" else values[0] for values in found]


def shapley_values(items: list[Item], samples: int | None = None, extra: int = EXTRA) -> list[np.ndarray]:
    """Return each item's Shapley values (2, units) for the target and the foil, from one set of forward passes.

    For a choice or an answer they are those of the margin (1, units).
    """
    short = [item for item in items if len(item.units) <= MOST_DENSE_UNITS]
    designs = [design(len(item.units), _sample_count(len(item.units), samples, extra), item.rng) for item in short]
    keeps = [np.vstack([np.zeros(kept.shape[1], bool), np.ones(kept.shape[1], bool), kept]) for kept, _ in designs]
    found = []
    for item, (kept, weights), scores in zip(
        short, designs, score_all(short, keeps, "pad") if short else [], strict=True
    ):
        values = _values(item, scores)
        found.append(regress(kept, weights, values[2:] - values[0], values[1] - values[0]))
    return [
        found.pop(0)
        if len(item.units) <= MOST_DENSE_UNITS
        else _of_a_long_text(item, _sample_count(len(item.units), samples, extra))
        for item in items
    ]


def _values(item: Item, scores: np.ndarray) -> np.ndarray:
    if item.decision == "label":
        return log_probabilities(scores)[:, [item.target, item.foil]]
    return item.margin(scores)[:, None]


def design(units: int, samples: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Choose coalitions (rows, units) and their weights. If `samples` covers every coalition, the result is exact."""
    if 2**units - 2 > samples:
        return sampled_coalitions(units, samples, rng), np.ones(samples)
    kept = coalitions(units)[1:-1]
    return kept, np.array([1 / (comb(units, size) * size * (units - size)) for size in kept.sum(1).tolist()])


def sampled_coalitions(units: int, samples: int, rng: np.random.Generator) -> np.ndarray:
    """Draw complementary pairs from the Shapley kernel. All then have the same weight, so no weight can underflow."""
    kept = rng.permuted(np.arange(units) < _sizes_of_pairs(units, samples, rng)[:, None], axis=1)
    return np.stack([kept, ~kept], axis=1).reshape(-1, units)[:samples]


def _sizes_of_pairs(units: int, samples: int, rng: np.random.Generator) -> np.ndarray:
    sizes = np.arange(1, units)
    chances = 1 / (sizes * (units - sizes))
    return rng.choice(sizes, size=(samples + 1) // 2, p=chances / chances.sum())


def regress(kept: np.ndarray, weights: np.ndarray, gains: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Fit values (outputs, units) to `gains` (rows, outputs) by least squares, so that they add up to `total`.

    We fit each unit's departure from an even share. Shifting all units alike has no effect on the centred design, so
    the least-norm solution has no such shift. The sum is therefore exact, even with fewer samples than units.
    """
    share = kept.mean(axis=1, keepdims=True)
    root = np.sqrt(weights)[:, None]
    centred = kept - share
    centred *= root
    departures = np.linalg.lstsq(centred, root * (gains - share * total), rcond=1e-10)[0]
    return (departures + total / kept.shape[1]).T


def _of_a_long_text(item: Item, samples: int) -> np.ndarray:
    """Fit the same regression in memory that is linear in the units.

    A coalition is a run of neighbours in one of a few random circular orders, and so still a uniform draw for its size.
    Its sum is then a difference of two cumulative sums, which lets an iterative solver do without the matrix.
    """
    from scipy.sparse.linalg import LinearOperator, lsqr

    units, rng = len(item.units), item.rng
    sizes = _sizes_of_pairs(units, samples, rng)
    places = rng.permuted(np.tile(np.arange(units), (ORDERS, 1)), axis=1)  # of each unit in each order
    orders, starts = rng.integers(ORDERS, size=len(sizes)), rng.integers(units, size=len(sizes))
    in_order, ends = places.argsort(axis=1), (starts + sizes) % units

    def values(kept: np.ndarray) -> np.ndarray:
        return _values(item, item.scores(kept, "pad"))

    gains = []
    for part in np.array_split(np.arange(len(sizes)), -(-len(sizes) // PAIRS_AT_ONCE)):
        kept = (places[orders[part]] - starts[part, None]) % units < sizes[part, None]
        gains.append((values(kept) - values(~kept)) / 2)  # a pair's two equations differ only in their sign
    nothing, everything = values(np.array([[False], [True]]).repeat(units, axis=1))
    total = everything - nothing

    def sums(departures: np.ndarray) -> np.ndarray:
        centred = (departures - departures.mean())[in_order]
        before = centred.cumsum(axis=1) - centred
        return before[orders, ends] - before[orders, starts]

    def transposed(residuals: np.ndarray) -> np.ndarray:
        edges = np.zeros(places.shape)
        np.add.at(edges, (orders, starts), residuals)
        np.subtract.at(edges, (orders, ends), residuals)
        shares = np.take_along_axis(edges.cumsum(axis=1), places, axis=1).sum(axis=0)
        return shares - shares.mean()

    matrix = LinearOperator((len(sizes), units), sums, transposed, dtype=float)
    targets = np.concatenate(gains) - (sizes[:, None] / units - 0.5) * total
    fits = [lsqr(matrix, target, atol=1e-10, btol=1e-10, iter_lim=MOST_ITERATIONS)[0] for target in targets.T]
    return np.array(fits) + total[:, None] / units
