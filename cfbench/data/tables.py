"""Tables that users bring: which files in a folder are data, and where the needed columns are in each."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

from cfbench.console import warn
from cfbench.data.delimited import SEPARATORS, Header, read_cells
from cfbench.data.lines import Row, read_json_lines, read_lines
from cfbench.errors import UserError, brief

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
HEADER_LINES = 30  # how far down the header may be, empty lines aside

_NOT_DATA = re.compile(
    r"(\.|~\$).* | thumbs\.db | desktop\.ini | __macosx | .*\.(md|pdf) | (readme([_-]\w+)?|licen[cs]e)(\.txt)?",
    re.IGNORECASE | re.VERBOSE,
)


def tables_in(home: Path) -> list[Path]:
    """The tables in a folder, or the one file. Anything else that could be data is an error, not a smaller data set."""
    if home.is_dir():
        try:
            paths = sorted(path for path in home.iterdir() if not _NOT_DATA.fullmatch(path.name))
        except OSError as error:
            raise UserError(f"Can't read the folder {home} ({brief(error)}). Check its permissions.") from error
    else:
        paths = [home] if home.exists() else []
    for path in paths:
        if path.is_dir():
            raise UserError(f"{path} is a folder, and isn't searched. Move its tables up to {home}, and the rest out.")
        if _suffix(path) not in SUFFIXES:
            raise UserError(
                f"{path} is none of {', '.join(SUFFIXES)}. If it holds data, save that as one of them, in UTF-8. "
                "Keep the original out of the task's folder."
            )
    return paths


def read_table(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, Row]]:
    """Each row's needed columns, with the number of the line that it begins on."""
    return _json_rows(path, columns) if _suffix(path) == ".jsonl" else _delimited_rows(path, columns)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _json_rows(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, Row]]:
    for line, row in read_json_lines(path):
        if all(column in row for column in columns):
            yield line, {column: row[column] for column in columns}
        else:
            values, positions = list(row.values()), _positions(f"{path}, line {line}", list(row), columns)
            yield line, {column: values[position] for column, position in positions.items()}


def _delimited_rows(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, Row]]:
    lines = list(read_lines(path))
    header = _likeliest_header(path, lines, columns)
    positions = _positions(f"{path}, line {header.line}", header.names, columns)
    _warn_of_rows_above(path, lines, header, positions.values())
    reading = read_cells(lines, header)
    if reading.fault:
        raise UserError(f"{path}, line {reading.fault_line}: {reading.fault}")
    for line, cells in reading.rows:
        # Files that were joined end to end repeat their header.
        if not all(_folded(cells[position]) == _folded(column) for column, position in positions.items()):
            yield line, {column: cells[position] for column, position in positions.items()}


def _likeliest_header(path: Path, lines: list[str], columns: Sequence[str]) -> Header:
    """The first line and separator that give most of the needed columns. That passes over titles and 'sep=;'."""
    starts = list(islice((i for i, line in enumerate(lines) if line.strip()), HEADER_LINES))
    if not starts:
        raise UserError(f"{path} is empty. Copy the file again, or remove it.")
    needed = set(map(_folded, columns))
    return max(
        (_header_at(lines, start, separator) for start in starts for separator in SEPARATORS),
        key=lambda header: (len(needed.intersection(map(_folded, header.names))), sum(map(bool, header.names)) > 1),
    )


def _header_at(lines: list[str], start: int, separator: str) -> Header:
    reader = csv.reader(lines[start : start + HEADER_LINES], delimiter=separator, skipinitialspace=True)
    names = [name.strip() for name in next(reader)]
    is_quoted = all(cell.strip().startswith('"') for cell in lines[start].split(separator) if cell.strip())
    return Header(start + reader.line_num, separator, names, is_quoted)


def _warn_of_rows_above(path: Path, lines: list[str], header: Header, needed: Collection[int]) -> None:
    """Sorting a sheet can move its header down among the rows."""
    for start in range(header.line - 1):
        cells = _header_at(lines[: header.line - 1], start, header.separator).names
        if len(cells) == len(header.names) and all(cells[position] for position in needed):
            warn(f"{path}, line {start + 1} is above the header and isn't read. If it is data, move the header up.")
            return


def _positions(place: str, names: list[str], columns: Sequence[str]) -> dict[str, int]:
    positions = {}
    for column in columns:
        found = [i for i, name in enumerate(names) if name == column] or [
            i for i, name in enumerate(names) if _folded(name) == _folded(column)
        ]
        if not found:
            listing = ", ".join(repr(name[:40]) for name in names[:30] if name) or "none"
            raise UserError(
                f"{place}: no column '{column}'. The file's columns are {listing}; the task needs "
                f"{', '.join(columns)}. Give the columns these names, or move the file away if it isn't data."
            )
        if len(found) > 1:
            raise UserError(f"{place}: {len(found)} columns are called '{column}'. Rename all but one.")
        positions[column] = found[0]
    return positions


def _folded(name: str) -> str:
    return name.lstrip("\ufeff").strip().casefold()
