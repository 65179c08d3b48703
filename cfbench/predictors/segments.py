"""Larger units: a text's words and sentences, and the tokens that fall in each."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate, groupby

import regex

from cfbench.predictors.encoding import Encoded
from cfbench.text import Unit

# Unicode's rules miss the full stop of lower-cased corpora, which stands apart, and Thai, where a space is the mark.
_OTHER_SENTENCE_ENDS = regex.compile(r"""(?<=\s[.!?]+)\s+(?=\w)|(?<=\p{Thai})\s+(?=\p{Thai})(?![ๆฯ])""")


def segment_starts(text: str, unit: str) -> list[int]:
    """ICU has dictionaries for the scripts without spaces."""
    from icu4py.breakers import SentenceBreaker, WordBreaker

    breaker = WordBreaker(text, "en") if unit == "word" else SentenceBreaker(text, "en@ss=standard")
    starts = set(accumulate(map(len, breaker), initial=0))  # its own offsets count UTF-16 code units
    if unit == "sentence":
        starts |= {match.end() for match in _OTHER_SENTENCE_ENDS.finditer(text)}
    return sorted(starts)


def with_units(encoded: Encoded, unit: str) -> Encoded:
    """The same tokens, joined into words or sentences. A token that reaches into the next joins the two."""
    if unit == "token":
        return encoded
    units: list[Unit] = []
    tokens: list[list[int]] = []
    for field, own in groupby(zip(encoded.units, encoded.unit_tokens, strict=True), lambda pair: pair[0].field):
        text = encoded.fields[field]
        starts, reached = segment_starts(text, unit), 0
        for small, positions in own:
            start = small.start
            if bisect_right(starts, start) == reached:
                start, positions = units.pop().start, tokens.pop() + positions
            units.append(Unit(field, start, small.end, text[start : small.end]))
            tokens.append(positions)
            reached = bisect_right(starts, small.end - 1)
    return replace(encoded, units=units, unit_tokens=tokens)
