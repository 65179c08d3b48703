"""Stable hashes, and the randomness that is keyed by them."""

import hashlib
import json
from typing import Any

import numpy as np

DIGEST_LENGTH = 16


def digest(*parts: Any) -> str:
    """A short hash of JSON-like values that is the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def keyed_rng(*key: Any) -> np.random.Generator:
    """Randomness from a key such as (seed, example, purpose), so that order and batching can't change it."""
    return np.random.default_rng(int(digest(*key), 16))
