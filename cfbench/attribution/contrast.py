"""Arithmetic that methods share."""

import numpy as np


def log_probabilities(scores: np.ndarray) -> np.ndarray:
    """Over the labels, which are the last axis."""
    return scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)


def target_minus_foil(attributions: np.ndarray) -> np.ndarray:
    """(units,) from the target's and the foil's attributions (2, units), each first scaled to L2 norm 1."""
    norms = np.linalg.norm(attributions, axis=1, keepdims=True)
    target, foil = attributions / np.where(norms == 0, 1, norms)
    return target - foil


def coalitions(units: int) -> np.ndarray:
    """(2 ** units, units): every keep-mask, from none to all."""
    return ((np.arange(2**units)[:, None] >> np.arange(units)) & 1).astype(bool)
