"""Which units a level replaces."""

import numpy as np

from cfbench.core.digests import keyed_rng

LEVELS = (10, 20, 30, 40, 50)


def rank_units(scores: np.ndarray, seed: int, example_id: str) -> list[int]:
    """Highest signed score first. Ties go by a shuffle, or a constant method would be a positional one."""
    shuffle = keyed_rng(seed, example_id, "ties").permutation(len(scores))
    return np.lexsort((shuffle, -scores)).tolist()


def level_size(units: int, percent: int) -> int:
    """ceil(percent * units / 100). In integers, since 0.1 * 30 is above 3 in floats."""
    return -(-percent * units // 100)


def select(ranking: list[int], percent: int) -> tuple[int, ...]:
    """The level's top units, in text order."""
    return tuple(sorted(ranking[: level_size(len(ranking), percent)]))
