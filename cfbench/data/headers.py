"""Telling a table's header from the titles above it, and finding columns in it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cfbench.errors import UserError

HEADER_LINES = 30  # how far down the header may be, empty lines aside
TEXT_NAMES = {"text", "texts", "sentence", "review", "reviews", "content", "comment", "comments", "body", "message"}
TEXT_NAMES |= {"tweet", "post", "document", "input", "utterance", "question", "query", "abstract", "description"}
TEXT_NAMES |= {"feedback", "premise", "hypothesis"}
LABEL_NAMES = {
    "label",
    "labels",
    "class",
    "category",
    "sentiment",
    "target",
    "gold",
    "topic",
    "polarity",
    "intent",
    "y",
}


@dataclass(frozen=True)
class Header:
    line: int  # the one that it ends on, from 1
    names: list[str]
    first_line: int
    separator: str = ""
    is_quoted: bool = False

    @property
    def named(self) -> int:
        return sum(map(bool, self.names))

    def numbered(self) -> "Header":
        """For a table without one, where this was its first row."""
        names = [str(number) for number in range(1, len(self.names) + 1)]
        return Header(self.first_line - 1, names, self.first_line, self.separator, self.is_quoted)

    def fits(self, cells: Sequence[str]) -> bool:
        if len(cells) == len(self.names):
            return True
        last = max((position for position, name in enumerate(self.names, start=1) if name), default=0)
        return len(cells) >= last and is_blank(cells[last:])  # spreadsheets pad rows with empty cells


def likelihood(header: Header, below: Sequence[Sequence[str]], needed: Sequence[str]) -> tuple[int, ...]:
    """Of being the header, given the rows below. The first of the likeliest is taken."""
    names = set(map(folded, header.names))
    rows = [cells for cells in below if not is_blank(cells)]
    # A title padded to the table's width names fewer columns than the rows fill. An index column has no name.
    full = [cells for cells in rows if header.fits(cells) and sum(map(bool, cells)) <= header.named + 1]
    is_table = header.named > 1 and len(full) >= max(0.8 * len(rows), min(3, header.first_line))
    if needed:
        return len(names.intersection(map(folded, needed))), is_table, header.named > 1 and len(needed) > 1
    is_known = bool(names & (TEXT_NAMES | LABEL_NAMES))
    opens_a_list = is_known and header.first_line == 1 and bool(below and not is_blank(below[0]))
    return is_known and header.named > 1, opens_a_list and header.named == 1, is_table, is_known


def positions(place: str, names: Sequence[str], columns: Sequence[str]) -> dict[str, int]:
    found = {}
    for column in columns:
        exact = [i for i, name in enumerate(names) if name == column]
        if not (alike := exact or [i for i, name in enumerate(names) if folded(name) == folded(column)]):
            raise UserError(
                f"{place}: no column '{column}'. The file's columns are {listed(names)}; the task needs "
                f"{', '.join(columns)}. Give the columns these names, or move the file away if it isn't data."
            )
        if len(alike) > 1:
            raise UserError(f"{place}: {len(alike)} columns are called '{column}'. Rename all but one.")
        found[column] = alike[0]
    return found


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30] if name) or "none"


def folded(name: str) -> str:
    return " ".join(name.lstrip("\ufeff").split()).casefold()


def words_of(name: str) -> set[str]:
    """Of a name such as review_text or reviewText."""
    return set(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))
