"""Whether cfbench and another implementation of a method give the same scores, up to rounding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

FLOAT32_TOLERANCE = 1e-3  # of an example's largest score
ROUNDING_FACTOR = 3  # in half precision, cfbench's error may be this multiple of the other implementation's


class Agreement(NamedTuple):
    holds: bool
    figures: str


def agreement(own: Sequence[Any], theirs: Sequence[Any], theirs_in_float32: Sequence[Any] | None = None) -> Agreement:
    """Compare the scores of each example. Give `theirs_in_float32` if the other two are in half precision.

    No fixed tolerance suits half precision, since its error depends on the model and the method: erasure subtracts two
    nearly equal outputs, and can be off by a fifth. So the tolerance depends on the other implementation's error.
    """
    if theirs_in_float32 is None:
        difference = largest_difference(own, theirs)
        return Agreement(difference < FLOAT32_TOLERANCE, f"{difference:.0e}")
    own_error, their_error = (relative_error(scores, theirs_in_float32) for scores in (own, theirs))
    holds = own_error < max(FLOAT32_TOLERANCE, ROUNDING_FACTOR * their_error) and their_error < 1 / ROUNDING_FACTOR
    return Agreement(holds, f"{own_error:.1%} / {their_error:.1%}")


def meaning_of_figures(dtype_name: str) -> str:
    if dtype_name == "float32":
        return "A difference is the largest one, as a share of its example's largest score."
    return "A difference shows two relative errors, cfbench's and then the other's, against the other's float32 scores."


def largest_difference(first: Sequence[Any], second: Sequence[Any]) -> float:
    """Over the examples, as a share of each one's largest score."""
    pairs = [(np.array(a, dtype=float), np.array(b, dtype=float)) for a, b in zip(first, second, strict=True)]
    return float(np.max([np.abs(a - b).max() / np.abs(a).max() for a, b in pairs]))  # NaN where a method failed


def relative_error(found: Sequence[Any], exact: Sequence[Any]) -> float:
    """Return the L2 norm of all the differences, divided by that of the exact scores."""
    differences = [np.array(a, dtype=float) - np.array(b, dtype=float) for a, b in zip(found, exact, strict=True)]
    return float(np.linalg.norm(np.concatenate(differences)) / np.linalg.norm(np.concatenate(exact)))
