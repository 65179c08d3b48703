"""Which units a level replaces."""

import numpy as np

from cfbench.digests import keyed_rng


def rank_units(scores: np.ndarray, seed: int, example_id: str) -> list[int]:
    """Highest signed score first. Ties go by a shuffle, or a constant method would be a positional one."""
    shuffle = keyed_rng(seed, example_id, "ties").permutation(len(scores))
    return np.lexsort((shuffle, -scores)).tolist()


def select(ranking: list[int], percent: int) -> tuple[int, ...]:
    """The top ceil(percent * units / 100), in text order. In integers, since 0.1 * 30 is above 3 in floats."""
    return tuple(sorted(ranking[: -(-percent * len(ranking) // 100)]))
