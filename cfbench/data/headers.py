"""Telling a table's header from the titles above it, and finding columns in it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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


class Likelihood(NamedTuple):
    """Of being the header. An earlier key outweighs the later ones, and the first of the likeliest is taken."""

    needed_names: int
    known_names_over_a_table: int
    stands_on_its_rows: bool  # a block of notes ends with an empty line
    names_over_a_table: bool
    known_names: bool
    is_over_a_table: bool
    opens_a_list: bool


def likelihood(header: Header, below: Sequence[Sequence[str]], needed: Sequence[str]) -> Likelihood:
    rows = [
        cells for cells in below if not is_blank(cells) and list(map(folded, cells)) != list(map(folded, header.names))
    ]
    # A title padded to the table's width names fewer columns than the rows fill. An index column has no name.
    full = [cells for cells in rows if header.fits(cells) and sum(map(bool, cells)) <= header.named + 1]
    is_table = header.named > 1 and len(full) >= max(0.8 * len(rows), min(3, header.first_line))
    is_data = any(
        (len(name.split()) > 3 and not name.endswith("?")) or any(folded(cells[i]) == folded(name) for cells in full)
        for i, name in enumerate(header.names)
        if name
    )
    known = sum(len(words := words_of(name)) < 4 and bool(words & (TEXT_NAMES | LABEL_NAMES)) for name in header.names)
    are_names = is_table and not is_data
    return Likelihood(
        len(set(map(folded, header.names)).intersection(map(folded, needed))),
        known * are_names,
        bool(known) and are_names and not any(map(is_blank, below[:4])),
        are_names and not any(re.fullmatch(r"[\d.,+-]+", name) for name in header.names),
        bool(known) and header.named > 1 and (not is_data or header.first_line == 1),
        is_table or (len(needed) > 1 and header.named > 1),
        bool(known) and not is_data and any(folded(name) in TEXT_NAMES for name in header.names),
    )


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
