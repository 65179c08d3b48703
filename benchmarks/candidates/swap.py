"""An experimental method that estimates the effect of swapping each word. docs/findings.md has its results."""

from itertools import groupby

import numpy as np

from cfbench import Item, Passes, method
from cfbench.attribution import KNOWN_ARCHITECTURES, MODEL_PREDICTORS, margin_gradients, shared_margin_gradients
from cfbench.attribution.item import transformer_with
from cfbench.models.tokens import segment_starts
from cfbench.predictors.interface import Capability


@method(
    "swap",
    batched=True,
    passes=lambda units: Passes(gradients=2),
    predictors=MODEL_PREDICTORS,
    architectures=KNOWN_ARCHITECTURES,
)
def swap(items: list[Item]) -> list[np.ndarray]:
    """What the margin would lose if the word became the vocabulary's best token for the foil, plus gradnorm2."""
    from cfbench.attribution import modified_backward

    predictor = transformer_with(items[0].predictor, Capability.EMBEDDINGS)
    with modified_backward(predictor, slopes=True):
        modified_gradients = margin_gradients(items)
    vocabulary, attributions = predictor.model.get_input_embeddings().weight, []
    for item, slopes, gradient in zip(items, modified_gradients, shared_margin_gradients(items), strict=True):
        token = int((vocabulary @ slopes.sum(0).to(vocabulary)).argmin())
        losses = (slopes * (item.embeddings - predictor.feeder.embed([token]).float().cpu())).sum(-1)
        attributions.append(
            _by_word(item, _scaled(item.to_units(losses)) + _scaled(item.to_units(gradient.norm(dim=-1))))
        )
    return attributions


def _scaled(scores: np.ndarray) -> np.ndarray:
    return scores / (np.linalg.norm(scores) or 1)


def _by_word(item: Item, scores: np.ndarray) -> np.ndarray:
    """Give each unit the mean score of its word, since half a word can seldom be replaced."""
    starts = {field: segment_starts(text, "word") for field, text in item.fields.items()}
    words = [(unit.field, np.searchsorted(starts[unit.field], unit.start, "right")) for unit in item.units]
    for _, group in groupby(range(len(words)), words.__getitem__):
        numbers = list(group)
        scores[numbers] = scores[numbers].mean()
    return scores
