"""From the lines of a delimited file to its cells, with quote marks as quoting or as text."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import dropwhile, islice

from cfbench.core import limits
from cfbench.data.headers import HEADER_LINES, Header, count_needed, is_blank

SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "pipe"}
_RARE_IN_TEXT = "\t|"  # so programs write them with no quoting at all
_QUOTED_CELL = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')
_BAD_QUOTE = (
    "a quote mark opens a cell and doesn't close at its end. "
    'Put the whole text in quote marks and double those inside it: """Yes,"" she said."'
)
Cells = Iterator[tuple[int, list[str]]]  # each row with its first line's number

csv.field_size_limit(limits.LINE_BYTES)  # or a long text in a column that nobody needs would stop the run


class ParseError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


def first_rows(opening: list[str], needed: Sequence[str]) -> list[Header]:
    """Splits the first lines at the separator that shows the `needed` names, or else gives the most regular table.

    Where none gives a table, each line is one text, as in a tab-separated file with one column.
    """

    def rank(rows: list[Header]) -> tuple[int, float]:
        return max((count_needed(row, needed) for row in rows[:HEADER_LINES]), default=0), _regularity(rows)

    return max((list(_split(opening, separator)) for separator in SEPARATORS), key=rank)


def _split(lines: list[str], separator: str) -> Iterator[Header]:
    start = 0
    while start < len(lines):
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells, end = next(reader), start + reader.line_num
        except csv.Error:  # an unclosed quote mark must not swallow the lines below it
            cells, end = next(csv.reader([lines[start]], delimiter=separator, skipinitialspace=True)), start + 1
        if not is_blank(cells) and not re.fullmatch(r'"?sep=."?\W*', lines[start]):
            is_quoted = all(cell.strip().startswith('"') for cell in lines[start].split(separator) if cell.strip())
            is_spaced = not is_quoted and f"{separator} " in _QUOTED_CELL.sub("", lines[start])
            yield Header(end, [cell.strip() for cell in cells], start + 1, separator, is_quoted, is_spaced)
        start = end


def _regularity(rows: list[Header]) -> float:
    """The share of the table's rows that have its most common width, or 0 if the separator is only punctuation."""
    table = list(dropwhile(lambda row: len(row.names) == 1, rows))
    split = [row for row in table if len(row.names) > 1]
    if 2 * len(split) <= len(table) or len(split) < min(2, len(rows)) or len(rows) - len(table) >= HEADER_LINES:
        return 0
    return 0 if _are_sentences(split) else max(Counter(len(row.names) for row in split).values()) / len(rows)


def _are_sentences(rows: list[Header]) -> bool:
    """Whether most rows have a space after the separator, and several words in their first and last cells."""
    if rows[0].separator in _RARE_IN_TEXT or 2 * sum(row.is_spaced for row in rows) <= len(rows):
        return False
    if (rows[0].first_line == 1 or not rows[0].is_spaced) and len(" ".join(rows[0].names).split()) < 5:  # a header
        return False
    return all(sum(len(row.names[end].split()) for row in rows) > 1.5 * len(rows) for end in (0, -1))


def read_cells(lines: Callable[[], Iterable[str]], header: Header) -> Cells:
    """`lines` reads the file anew, which may be needed twice."""

    def below() -> Iterator[str]:
        return islice(lines(), header.line, None)

    is_quoted, plain_fault = True, None
    try:
        if _may_be_unquoted(header) and len(header.names) == 1:  # any line is a whole row, so only the marks can tell
            is_quoted = all(_read_quoted(below(), header))
        elif _may_be_unquoted(header):
            is_quoted = _has_quoting(_read_plain(below(), header), len(header.names))
    except ParseError as fault:
        is_quoted, plain_fault = len(header.names) > 1, fault
    try:
        yield from (_read_quoted if is_quoted else _read_plain)(below(), header)
    except ParseError as fault:
        # A quoted text with a line break, or a broken row: the reading that gets further knows which.
        raise plain_fault if plain_fault and fault.line < plain_fault.line else fault from None


def _may_be_unquoted(header: Header) -> bool:
    return header.separator in _RARE_IN_TEXT and not header.is_quoted


def _read_plain(lines: Iterable[str], header: Header) -> Cells:
    for number, line in enumerate(lines, start=header.line + 1):
        if not is_blank(cells := line.removesuffix("\n").split(header.separator)):
            yield number, _fitted(cells, header, number)


def _read_quoted(lines: Iterable[str], header: Header) -> Cells:
    own: list[str] = []  # the lines of the row that is being read

    def noted() -> Iterator[str]:
        for line in lines:
            own.append(line)
            yield line

    # The csv module's strict mode would refuse a space after a closing quote mark, so a pattern checks the row.
    separator = re.escape(header.separator)
    cell = rf'(?: *+{_QUOTED_CELL.pattern} *|(?! *")[^{separator}\n]*+)'
    is_sound, first = re.compile(rf"{cell}(?:{separator}{cell})*+\n?").fullmatch, header.line + 1
    try:
        for cells in csv.reader(noted(), delimiter=header.separator, skipinitialspace=True):
            if ('"' in own[0] and not is_sound("".join(own))) or (len(own) > 1 and _holds_several_rows(own, header)):
                raise ParseError(first, _BAD_QUOTE)
            if not is_blank(cells):
                yield first, _fitted(cells, header, first)
            first += len(own)
            own.clear()
    except csv.Error:
        raise ParseError(first, _BAD_QUOTE) from None


def _has_quoting(rows: Cells, width: int) -> bool:
    """Whether the quote marks were put there by the program that saved the file, and not by the texts' authors."""
    quoted = doubled = strays = 0
    marks, bare, marked = {",", ";"}, set(), set()
    for _, cells in rows:
        for column, cell in enumerate(cells[:width]):
            if has_mark := '"' in cell:
                if _QUOTED_CELL.fullmatch(cell):
                    quoted, doubled = quoted + 1, doubled + ('""' in cell)
                else:
                    strays += 1
                marked.add(column)
            elif cell:
                bare.add(column)
            if marks:
                marks = {mark for mark in marks if (mark in cell) == has_mark}
    # Either whole texts are quotations, or a rule was at work: Excel quotes the cells with a list separator in them,
    # and databases quote whole columns.
    return doubled > strays or bool(quoted and not strays and (marks or marked - bare))


def _holds_several_rows(lines: list[str], header: Header) -> bool:
    """A quotation that runs over paragraphs looks like one quoted cell with the rows between in it."""
    whole_rows = sum(header.fits(line.split(header.separator)) for line in lines)
    return _may_be_unquoted(header) and header.named > 1 and whole_rows > 1


def _fitted(cells: list[str], header: Header, line: int) -> list[str]:
    if header.fits(cells):
        return cells
    raise ParseError(
        line,
        f"{len(cells)} cell{'s' * (len(cells) != 1)}, where the header on line {header.line or 1} has "
        f"{len(header.names)}. Give the row one cell for each column, and put a text that has a "
        f"{SEPARATORS[header.separator]} or a line break in quote marks.",
    )
