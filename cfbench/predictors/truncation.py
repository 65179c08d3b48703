"""Cutting a text so that it fits a predictor's window."""

from collections.abc import Callable

from cfbench.predictors.encoding import Encoded
from cfbench.text import Fields, editable

MOST_CHARACTERS_A_TOKEN = 100  # beyond so many, a text isn't even tokenised


def as_taken(encode: Callable[[Fields], Encoded], fields: Fields, window: int, truncates: bool) -> Encoded:
    """Cut for a predictor that `truncates`, and otherwise perhaps beyond its window."""
    return _fitted(encode, fields, window) if truncates else encode(fields)


def _fitted(encode: Callable[[Fields], Encoded], fields: Fields, window: int) -> Encoded:
    """Without the last units of whichever text is longer, as tokenizers truncate.

    The prompt and the fixed fields stay whole.
    """
    texts = editable(fields)
    encoded = encode(fields | {field: text[: window * MOST_CHARACTERS_A_TOKEN] for field, text in texts.items()})
    while (excess := len(encoded.row.ids) - window) > 0:
        ends: dict[str, list[tuple[int, int]]] = {field: [] for field in texts}
        for unit, tokens in zip(encoded.units, encoded.unit_tokens, strict=True):
            ends[unit.field].append((unit.end, len(tokens)))
        if len(max(ends.values(), key=len)) < 2:
            break
        while excess > 0 and len(longest := max(ends.values(), key=len)) > 1:
            excess -= longest.pop()[1]
        cut = {field: encoded.fields[field][: own[-1][0] if own else 0] for field, own in ends.items()}
        encoded = encode(fields | cut)
    return encoded
