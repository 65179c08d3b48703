"""The `neutral` strategy's edits: each word has its replacements, and an edit swaps in those of the selected words."""

from collections.abc import Sequence
from typing import NamedTuple

from cfbench.core.text import Fields, Span, splice

NEUTRAL_PASSES = 5  # over a text; each masks every fifth word


class Replacement(NamedTuple):
    """A word of an example, and what may be written in its place."""

    field: str
    start: int
    end: int
    words: Sequence[str]


def swap_in(fields: Fields, replacements: Sequence[Replacement], selected: Sequence[Span], draw: int) -> Fields:
    """Return the fields with every word that the selection touches swapped for its replacement number `draw`."""
    edited = {}
    for field, text in fields.items():
        spans = [span for span in selected if span.field == field]
        touched = [
            word
            for word in replacements
            if word.field == field and any(span.start < word.end and span.end > word.start for span in spans)
        ]
        places = [(word.start, word.end) for word in touched]
        edited[field] = splice(text, places, [word.words[draw % len(word.words)] for word in touched])
    return edited
