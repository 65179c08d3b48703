"""One prediction to explain, in terms that any library can take."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Case:
    prompt: str  # the whole input as text; a chat prompt spells its special tokens
    ids: list[int]
    unit_tokens: list[list[int]]  # each unit's positions in `ids`; all other tokens stay as they are
    outputs: list[int]  # for each label its token id (causal model) or its column of the head (classifier)
    offsets: np.ndarray  # (labels,): calibration, subtracted from the label scores
    target: int  # a position in `outputs`
    foil: int
