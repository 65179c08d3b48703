"""Ranking units by their scores, and selecting the top percentage of them that each level replaces."""

import numpy as np

from cfbench.core.digests import keyed_rng

LEVELS = (10, 20, 30, 40, 50)


def rank_units(scores: np.ndarray, seed: int, example_id: str) -> list[int]:
    """Returns unit indices from the highest signed score to the lowest.

    Ties are broken randomly. Otherwise a method with constant scores would rank units by position.
    """
    shuffle = keyed_rng(seed, example_id, "ties").permutation(len(scores))
    return np.lexsort((shuffle, -scores)).tolist()


def level_size(units: int, percent: int) -> int:
    """Returns ceil(percent * units / 100), computed in integers to avoid floating-point rounding."""
    return -(-percent * units // 100)


def select(ranking: list[int], percent: int) -> tuple[int, ...]:
    """Returns the indices of the top `percent` of the ranking, in text order."""
    return tuple(sorted(ranking[: level_size(len(ranking), percent)]))
