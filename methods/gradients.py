"""Methods that read the margin's gradient at each token's input embedding (Yin and Neubig 2022)."""

import numpy as np

from cfbench import Item, method
from cfbench.attribution.item import margin_gradients


@method("gradnorm1", batched=True)
def gradnorm1(items: list[Item]) -> list[np.ndarray]:
    """L1 norm of the margin's gradient."""
    return [
        item.to_units(gradient.abs().sum(-1)) for item, gradient in zip(items, margin_gradients(items), strict=True)
    ]


@method("gradnorm2", batched=True)
def gradnorm2(items: list[Item]) -> list[np.ndarray]:
    """L2 norm of the margin's gradient."""
    return [item.to_units(gradient.norm(dim=-1)) for item, gradient in zip(items, margin_gradients(items), strict=True)]


@method("gradinp", batched=True)
def gradinp(items: list[Item]) -> list[np.ndarray]:
    """The margin's gradient, dotted with the embedding."""
    pairs = zip(items, margin_gradients(items), strict=True)
    return [item.to_units((gradient * item.embeddings).sum(-1)) for item, gradient in pairs]
