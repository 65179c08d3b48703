"""Telling two sets of vectors apart with a random forest."""

from typing import NamedTuple

import numpy as np

SIZES = (10, 20, 50, 100, 200, 500, 1000, 2000, 5000)


class ForestScore(NamedTuple):
    accuracy: float  # on the test part
    trees: int


def split_pairs(count: int, seed: int) -> list[np.ndarray]:
    """The numbers of the pairs for training, validation and test: 80, 10 and 10 percent."""
    tenth = max(1, round(count / 10))
    return np.split(np.random.default_rng(seed).permutation(count), [count - 2 * tenth, count - tenth])


def tell_apart(originals: np.ndarray, others: np.ndarray, seed: int, most_trees: int = SIZES[-1]) -> ForestScore:
    """Both are (pairs, width), and a pair stays in one part. Of equally good sizes the smallest is chosen."""
    from sklearn.ensemble import RandomForestClassifier

    training, validation, test = (
        (np.concatenate([originals[part], others[part]]), np.repeat([0, 1], len(part)))
        for part in split_pairs(len(originals), seed)
    )
    forest = RandomForestClassifier(warm_start=True, random_state=seed)
    best, verdict = -1.0, ForestScore(0.0, 0)
    for size in (size for size in SIZES if size <= most_trees and best < 1):
        forest.set_params(n_estimators=size).fit(*training)
        if (accuracy := forest.score(*validation)) > best:
            best, verdict = accuracy, ForestScore(float(forest.score(*test)), size)
    return verdict
