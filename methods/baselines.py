"""What a method has to beat."""

import numpy as np

from cfbench import Item, Passes, method


@method("random", passes=lambda units: Passes())
def random(item: Item) -> np.ndarray:
    """Seeded uniform numbers."""
    return item.rng.random(len(item.units))
