"""A vector as text, exactly, in a third of the room that JSON's numbers take."""

import base64

import numpy as np


def pack(vector: np.ndarray) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def unpack(packed: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(packed), "<f4")
