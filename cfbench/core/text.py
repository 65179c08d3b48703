"""Examples and character spans: the language that predictors, methods and editors share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from cfbench.core.digests import plain_digest

Fields = dict[str, str]
# A fixed field is part of an example and of its prompt, but has no units and is never edited. Its name has this
# prefix, so ids, cache keys and records cover it like any other field. Fixed fields come after the editable ones.
FIXED_PREFIX = "fixed:"
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"


def is_fixed(field: str) -> bool:
    return field.startswith(FIXED_PREFIX)


def editable(fields: Fields) -> Fields:
    return {field: text for field, text in fields.items() if not is_fixed(field)}


@dataclass(frozen=True)
class Example:
    fields: Fields
    label: int | None = None
    row: int | None = None  # its number in the file, where the task is sampled by row
    own_label: int | None = None  # the text's, where a planted rule decides `label`

    @cached_property
    def id(self) -> str:
        return plain_digest(self.fields.values())


@dataclass(frozen=True, slots=True)
class Span:
    field: str
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Unit(Span):
    """What gets a score and can be replaced. `text` is `fields[field][start:end]`."""

    text: str


def spans_in(field: str, units: Iterable[Span]) -> list[tuple[int, int]]:
    """The spans that the units cover in one field, in order, with those that touch joined."""
    spans: list[tuple[int, int]] = []
    for start, end in sorted((unit.start, unit.end) for unit in units if unit.field == field):
        if spans and start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
        else:
            spans.append((start, end))
    return spans


def units_touching(units: Iterable[Span], spans: Sequence[Span]) -> list[int]:
    return [
        i
        for i, unit in enumerate(units)
        if any(span.field == unit.field and span.start < unit.end and span.end > unit.start for span in spans)
    ]


def splice(text: str, spans: Sequence[tuple[int, int]], fills: Sequence[str]) -> str:
    """The text with each of the ordered spans replaced by its fill."""
    pieces = []
    position = 0
    for (start, end), fill in zip(spans, fills, strict=True):
        pieces += [text[position:start], fill]
        position = end
    return "".join(pieces) + text[position:]


def keeps_unselected(original: Fields, edited: Fields, selected: Sequence[Span]) -> bool:
    """Whether the edit can be had by changing only the selected spans. Spans one space apart count as one."""
    return all(_keeps_outside(text, edited[field], spans_in(field, selected)) for field, text in original.items())


def _keeps_outside(text: str, edited: str, spans: list[tuple[int, int]]) -> bool:
    if not spans:
        return edited == text
    head, tail = text[: spans[0][0]], text[spans[-1][1] :]
    if not edited.startswith(head):
        return False
    position = len(head)
    for (_, start), (end, _) in zip(spans, spans[1:], strict=False):
        if (between := text[start:end]) != " ":
            if (found := edited.find(between, position)) < 0:
                return False
            position = found + len(between)
    return edited[position:].endswith(tail)
