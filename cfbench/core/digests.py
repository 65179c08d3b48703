"""Stable hashes, and the randomness that is keyed by them."""

import hashlib
import json
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

import numpy as np

DIGEST_LENGTH = 16
_encode = json.JSONEncoder(sort_keys=True).encode


def digest(*parts: Any, length: int = DIGEST_LENGTH) -> str:
    """A short hash of JSON-like values that is the same in every process and on every machine."""
    return hashlib.sha256(_encode(parts).encode()).hexdigest()[:length]


def plain_digest(parts: Iterable[str | int]) -> str:
    """`digest(*parts)` in a third of the time, for the millions of rows that a table may have."""
    spelled = ", ".join([_quoted(part) if isinstance(part, str) else str(part) for part in parts])
    return hashlib.sha256(f"[{spelled}]".encode()).hexdigest()[:DIGEST_LENGTH]


def labels_digest(labels: Iterable[tuple[str, int | None]]) -> str:
    """Of a set of examples, each given as its id and its label."""
    return digest(sorted(labels, key=lambda pair: pair[0]))


def keyed_rng(*key: Any) -> np.random.Generator:
    """Randomness from a key such as (seed, example, purpose), so that order and batching can't change it."""
    return np.random.default_rng(int(digest(*key), 16))
