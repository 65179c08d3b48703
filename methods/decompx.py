"""DecompX: every hidden state kept as a sum of one vector for each input token."""

from typing import cast

import numpy as np

from cfbench import Item, Passes, method
from cfbench.models.architectures import ENCODERS


@method(
    "decompx",
    passes=lambda units: Passes(scores=units + 2),
    citation="Modarressi et al. 2023",
    predictors="classifier",
    architectures=ENCODERS,
)
def decompx(item: Item) -> np.ndarray:
    """The token's share of the margin, traced through every layer of an encoder."""
    from cfbench.attribution.decomposition import score_shares
    from cfbench.predictors.classifier import ClassifierPredictor

    shares = score_shares(cast(ClassifierPredictor, item.predictor), item.encoded)
    return item.to_units(item.margin(shares)[item.encoded.text_tokens])
