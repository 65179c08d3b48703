"""Blind baselines. They know the target and the foil, and never ask the predictor. A useful method must beat them."""

import numpy as np

from cfbench import Item, Passes, method


@method("lexicon", blind=True, uses="lexicon", passes=lambda units: Passes())
def lexicon(item: Item) -> np.ndarray:
    """Blind: word weights from a logistic regression on the training texts."""
    return item.lexicon.scores(item.fields, item.units, item.target, item.foil)


@method("transfer", batched=True, blind=True, uses="other_model", passes=lambda units, **_: Passes())
def transfer(items: list[Item], model: str | None = None, method: str = "attnlrp") -> list[np.ndarray]:
    """Blind: another model's explanation of the same target and foil."""
    return items[0].other_model.explain(items)


@method("parent", batched=True, blind=True, uses="parent", passes=lambda units, **_: Passes())
def parent(items: list[Item], method: str = "attnlrp") -> list[np.ndarray]:
    """Blind, on a twin task: the unaltered predictor's explanation of the twin's target and foil."""
    return items[0].other_model.explain(items)
