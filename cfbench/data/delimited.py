"""From the lines of a delimited file to its cells, with quote marks as quoting or as text."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from cfbench.data import limits
from cfbench.data.headers import HEADER_LINES, Header, is_blank

SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "pipe"}
_RARE_IN_TEXT = "\t|"  # so programs write them with no quoting at all
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')
_BAD_QUOTE = (
    "a quote mark opens a cell and doesn't close at its end. "
    'Put the whole text in quote marks and double those inside it: """Yes,"" she said."'
)
Cells = Iterator[tuple[int, list[str]]]  # each row with its first line's number

csv.field_size_limit(limits.LINE_BYTES)  # or a long text in a column that nobody needs would stop the run


class Fault(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


def possible_headers(opening: list[str]) -> Iterator[tuple[Header, list[list[str]]]]:
    """Each of the first lines under each separator, with the rows below it."""
    starts = (i for i, line in enumerate(opening) if line.strip() and not re.fullmatch(r'"?sep=."?\W*', line))
    for start in islice(starts, HEADER_LINES):
        for separator in SEPARATORS:
            reader = csv.reader(opening[start:], delimiter=separator, skipinitialspace=True)
            try:
                names, end = [name.strip() for name in next(reader)], start + reader.line_num
                below = list(islice(reader, HEADER_LINES))
            except csv.Error:
                continue
            if _is_a_sentence(opening[start], separator, below):
                continue
            is_quoted = all(cell.strip().startswith('"') for cell in opening[start].split(separator) if cell.strip())
            yield Header(end, names, start + 1, separator, is_quoted), below


def _is_a_sentence(line: str, separator: str, below: list[list[str]]) -> bool:
    """Whether the separator is only punctuation, in a file that has one text on each line."""
    if (
        separator in _RARE_IN_TEXT
        or len(line.split()) < 5
        or not 0 < line.count(separator) == line.count(f"{separator} ")
    ):
        return False
    columns = zip(*filter(None, below), strict=False)
    return '"' not in line and all(sum(len(cell.split()) for cell in cells) > 1.5 * len(cells) for cells in columns)


def read_cells(lines: Callable[[], Iterable[str]], header: Header) -> Cells:
    """`lines` reads the file anew, which may be needed twice."""

    def below() -> Iterator[str]:
        return islice(lines(), header.line, None)

    if not _may_be_unquoted(header):
        yield from _read_quoted(below(), header)
        return
    if len(header.names) == 1:  # any line is then a whole row, so only the marks themselves can tell
        is_quoted = _is_sound(_read_quoted(below(), header))
        yield from (_read_quoted if is_quoted else _read_plain)(below(), header)
        return
    try:
        is_quoted, plain_fault = _has_quoting(_read_plain(below(), header), len(header.names)), None
    except Fault as fault:
        is_quoted, plain_fault = True, fault
    try:
        yield from (_read_quoted if is_quoted else _read_plain)(below(), header)
    except Fault as fault:
        # A quoted text with a line break, or a broken row: the reading that gets further knows which.
        raise plain_fault if plain_fault and fault.line < plain_fault.line else fault from None


def _may_be_unquoted(header: Header) -> bool:
    return header.separator in _RARE_IN_TEXT and not header.is_quoted


def _is_sound(rows: Cells) -> bool:
    try:
        return all(rows)
    except Fault:
        return False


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

    first, width = header.line + 1, len(header.names)
    while True:
        try:
            for cells in csv.reader(noted(), delimiter=header.separator, skipinitialspace=True, strict=True):
                if len(own) > 1 and _may_be_unquoted(header) and _holds_several_rows(own, header):
                    raise Fault(first, _BAD_QUOTE)
                if len(cells) == width and cells[0].strip():
                    yield first, cells
                elif not is_blank(cells):
                    yield first, _fitted(cells, header, first)
                first += len(own)
                own.clear()
            return
        except csv.Error:
            yield first, _fitted(_with_spaces_after_quotes(own, iter(lines), header, first), header, first)
            first += len(own)
            own.clear()


def _with_spaces_after_quotes(own: list[str], rest: Iterator[str], header: Header, first: int) -> list[str]:
    """The cells of a row that the csv module refuses, if its only fault is a space after a closing mark."""
    separator = re.escape(header.separator)
    cell = rf'(?: *+{_QUOTED_CELL.pattern} *|(?! *")[^{separator}\n]*+)'
    while "".join(own).count('"') % 2 and len(own) < 1000 and (line := next(rest, "")):
        own.append(line)
    if not re.fullmatch(rf"{cell}(?:{separator}{cell})*\n?", "".join(own)):
        raise Fault(first, _BAD_QUOTE)
    return next(csv.reader(own, delimiter=header.separator, skipinitialspace=True))


def _has_quoting(rows: Cells, width: int) -> bool:
    """Whether the quote marks were put there by the program that saved the file, and not by the texts' authors."""
    quoted = doubled = strays = 0
    marks, bare, marked = {",", ";"}, set(), set()
    for _, cells in rows:
        for column, cell in enumerate(cells[:width]):
            if has_mark := '"' in cell:
                is_quoted = bool(_QUOTED_CELL.fullmatch(cell))
                quoted, doubled, strays = (
                    quoted + is_quoted,
                    doubled + (is_quoted and '""' in cell),
                    strays + (not is_quoted),
                )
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
    return header.named > 1 and sum(header.fits(line.split(header.separator)) for line in lines) > 1


def _fitted(cells: list[str], header: Header, line: int) -> list[str]:
    if header.fits(cells):
        return cells
    raise Fault(
        line,
        f"{len(cells)} cell{'s' * (len(cells) != 1)}, where the header on line {header.line or 1} has "
        f"{len(header.names)}. Give the row one cell for each column, and put a text that has a "
        f"{SEPARATORS[header.separator]} or a line break in quote marks.",
    )
