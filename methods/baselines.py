"""Baselines that ignore the model. A useful method must beat them."""

from typing import Literal

import numpy as np

from cfbench import Item, Passes, method


@method("random", passes=lambda units: Passes())
def random(item: Item) -> np.ndarray:
    """Seeded uniform numbers."""
    return item.rng.random(len(item.units))


@method("position", passes=lambda units, first: Passes())
def position(item: Item, first: Literal["end", "start"] = "end") -> np.ndarray:
    """The units in order, from the text's end or from its start."""
    return np.arange(len(item.units)) * (1.0 if first == "end" else -1.0)
