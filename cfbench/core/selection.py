"""Ranking units by their scores, and selecting the top ones that each level replaces."""

from dataclasses import dataclass

import numpy as np

from cfbench.core.digests import keyed_rng

LEVELS = (10, 20, 30, 40, 50)  # the default levels, in percent


def rank_units(scores: np.ndarray, seed: int, example_id: str) -> list[int]:
    """Returns unit indices from the highest signed score to the lowest.

    Ties are broken randomly. Otherwise a method with constant scores would rank units by position.
    """
    shuffle = keyed_rng(seed, example_id, "ties").permutation(len(scores))
    return np.lexsort((shuffle, -scores)).tolist()


@dataclass(frozen=True)
class Levels:
    """How many of the top units a run replaces, in increasing order: percents of a text's units, or counts of them."""

    values: tuple[int, ...] = LEVELS
    are_counts: bool = False

    def size(self, units: int, level: int) -> int:
        """Return how many of a text's units this level replaces."""
        # A percent is rounded up, in integers to avoid floating-point error.
        return min(level, units) if self.are_counts else -(-level * units // 100)

    def sizes(self, units: int) -> list[int]:
        return [self.size(units, level) for level in self.values]

    def select(self, ranking: list[int], level: int) -> tuple[int, ...]:
        """Return the indices of the top units at this level, in text order."""
        return tuple(sorted(ranking[: self.size(len(ranking), level)]))


DEFAULT_LEVELS = Levels()
