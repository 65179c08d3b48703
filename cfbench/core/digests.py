"""Stable hashes, and random generators that are seeded by them."""

import hashlib
import json
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

import numpy as np

DIGEST_LENGTH = 16
_encode = json.JSONEncoder(sort_keys=True).encode


def digest(*parts: Any, length: int = DIGEST_LENGTH) -> str:
    """Returns a short hash of JSON-like values that is the same in every process and on every machine."""
    return hashlib.sha256(_encode(parts).encode()).hexdigest()[:length]


def plain_digest(parts: Iterable[str | int]) -> str:
    """Returns `digest(*parts)` for strings and integers, about three times faster. Tables can have millions of rows."""
    joined = ", ".join([_quoted(part) if isinstance(part, str) else str(part) for part in parts])
    return hashlib.sha256(f"[{joined}]".encode()).hexdigest()[:DIGEST_LENGTH]


def labels_digest(labels: Iterable[tuple[str, int | None]]) -> str:
    """Hashes a set of examples, each given as (id, label), regardless of their order."""
    return digest(sorted(labels, key=lambda pair: pair[0]))


def keyed_rng(*key: Any) -> np.random.Generator:
    """Returns a generator seeded by a key such as (seed, example, purpose), so order and batching can't affect it."""
    return np.random.default_rng(int(digest(*key), 16))
