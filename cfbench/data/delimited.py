"""From the lines below a header to their cells, with quote marks as quoting or as text."""

import csv
import re
from dataclasses import dataclass, field

SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "pipe"}
_RARE_IN_TEXT = "\t|"  # so programs write them with no quoting at all
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')

csv.field_size_limit(2**31 - 1)  # or a long text in a column that nobody needs would stop the run


@dataclass(frozen=True)
class Header:
    line: int  # the one that it ends on, from 1
    separator: str
    names: list[str]
    is_quoted: bool


@dataclass
class Reading:
    """The rows, each with its first line's number, up to the first that is wrong."""

    rows: list[tuple[int, list[str]]] = field(default_factory=list)
    fault: str = ""
    fault_line: int = 0


def read_cells(lines: list[str], header: Header) -> Reading:
    if not _may_be_unquoted(header):
        return _read_quoted(lines, header)
    plain = _read_plain(lines, header)
    if not plain.fault:
        return _read_quoted(lines, header) if _has_quoting([cells for _, cells in plain.rows]) else plain
    # A quoted text with a line break, or a broken row: the reading that gets further knows which.
    quoted = _read_quoted(lines, header)
    return plain if quoted.fault and quoted.fault_line < plain.fault_line else quoted


def _may_be_unquoted(header: Header) -> bool:
    return header.separator in _RARE_IN_TEXT and not header.is_quoted


def _read_plain(lines: list[str], header: Header) -> Reading:
    rows: list[tuple[int, list[str]]] = []
    for number, line in enumerate(lines[header.line :], start=header.line + 1):
        if _is_blank(cells := line.removesuffix("\n").split(header.separator)):
            continue
        if not _fits(cells, header):
            return Reading(rows, _wrong_width(cells, header), number)
        rows.append((number, cells))
    return Reading(rows)


def _read_quoted(lines: list[str], header: Header) -> Reading:
    rows: list[tuple[int, list[str]]] = []
    reader = csv.reader(lines[header.line :], delimiter=header.separator, skipinitialspace=True, strict=True)
    bad_quote = (
        "a quote mark opens a cell and doesn't close at its end. "
        'Put the whole text in quote marks and double those inside it: """Yes,"" she said."'
    )
    first = header.line + 1
    try:
        for cells in reader:
            last = header.line + reader.line_num
            if last > first and _may_be_unquoted(header) and _holds_several_rows(lines[first - 1 : last], header):
                return Reading(rows, bad_quote, first)
            if not _is_blank(cells):
                if not _fits(cells, header):
                    return Reading(rows, _wrong_width(cells, header), first)
                rows.append((first, cells))
            first = last + 1
    except csv.Error:
        return Reading(rows, bad_quote, first)
    return Reading(rows)


def _has_quoting(rows: list[list[str]]) -> bool:
    """Whether the quote marks were put there by the program that saved the file, and not by the texts' authors."""
    cells = [cell for row in rows for cell in row]
    marked = [cell for cell in cells if '"' in cell]
    quoted = [cell for cell in marked if _QUOTED_CELL.fullmatch(cell)]
    strays = len(marked) - len(quoted)
    if sum('""' in cell for cell in quoted) > strays:
        return True
    if strays or not quoted:
        return False
    # Either whole texts are quotations, or a rule was at work: Excel quotes the cells with a list separator in them,
    # and databases quote whole columns.
    return any(all((mark in cell) == ('"' in cell) for cell in cells) for mark in ",;") or any(
        all('"' in cell for cell in column if cell) and any(column) for column in zip(*rows, strict=False)
    )


def _holds_several_rows(lines: list[str], header: Header) -> bool:
    """A quotation that runs over paragraphs looks like one quoted cell with the rows between in it."""
    return sum(_fits(line.split(header.separator), header) for line in lines) > 1


def _is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _fits(cells: list[str], header: Header) -> bool:
    if len(cells) == len(header.names):
        return True
    named = max(position for position, name in enumerate(header.names, start=1) if name)
    return len(cells) >= named and _is_blank(cells[named:])  # spreadsheets pad rows with empty cells


def _wrong_width(cells: list[str], header: Header) -> str:
    return (
        f"{len(cells)} cell{'s' * (len(cells) != 1)}, where the header on line {header.line} has {len(header.names)}. "
        f"Give the row one cell for each column, and put a text that has a {SEPARATORS[header.separator]} or a line "
        "break in quote marks."
    )
