"""A method of cfbench's own making. docs/measurements.md says how it fares."""

from itertools import groupby

import numpy as np

from cfbench import Item, Passes, method
from cfbench.attribution.item import margin_gradients, shared_margin_gradients
from cfbench.attribution.registry import MODELS
from cfbench.models.architectures import KNOWN
from cfbench.models.tokens import segment_starts


@method("swap", batched=True, passes=lambda units: Passes(gradients=2), predictors=MODELS, architectures=KNOWN)
def swap(items: list[Item]) -> list[np.ndarray]:
    """What the margin would lose if the word became the vocabulary's best token for the foil, plus gradnorm2."""
    from cfbench.attribution.backward_rules import backward_rules

    predictor = items[0].predictor
    with backward_rules(predictor.model, slopes=True):
        ruled = margin_gradients(items)
    vocabulary, found = predictor.model.get_input_embeddings().weight, []
    for item, slopes, gradient in zip(items, ruled, shared_margin_gradients(items), strict=True):
        token = int((vocabulary @ slopes.sum(0).to(vocabulary)).argmin())
        losses = (slopes * (item.embeddings - predictor.feeder.embed([token]).float().cpu())).sum(-1)
        found.append(_by_word(item, _scaled(item.to_units(losses)) + _scaled(item.to_units(gradient.norm(dim=-1)))))
    return found


def _scaled(scores: np.ndarray) -> np.ndarray:
    return scores / (np.linalg.norm(scores) or 1)


def _by_word(item: Item, scores: np.ndarray) -> np.ndarray:
    """A word's units get their mean, since half a word can seldom be replaced."""
    starts = {field: segment_starts(text, "word") for field, text in item.fields.items()}
    words = [(unit.field, np.searchsorted(starts[unit.field], unit.start, "right")) for unit in item.units]
    for _, group in groupby(range(len(words)), words.__getitem__):
        own = list(group)
        scores[own] = scores[own].mean()
    return scores
