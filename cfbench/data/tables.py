"""Tables that users bring: which files in a folder are data, and each one's columns and rows in any format."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from cfbench.config.task import TableOptions
from cfbench.core import limits
from cfbench.core.console import warn
from cfbench.core.errors import UserError, brief, unknown
from cfbench.data.delimited import Cells, ParseError, first_rows, read_cells
from cfbench.data.headers import (
    HEADER_LINES,
    Header,
    count_needed,
    count_usual,
    find_header,
    folded,
    is_blank,
    listed,
    positions,
)
from cfbench.data.text_files import (
    DataRow,
    is_json_lines,
    opened,
    read_json_lines,
    read_json_table,
    read_lines,
    refuse_over,
)

ZIP, PARQUET, OLD_WORKBOOK = b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0"  # how such files begin
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES, ".parquet", ".xlsx")
OPENING_ROWS = 200
OPENING_CHARACTERS = 2**20
PLAIN = TableOptions()
Rows = Iterator[tuple[int, DataRow]]  # each with its number
_NOT_DATA = re.compile(
    r"(\.|~\$).* | thumbs\.db | desktop\.ini | __macosx | .*\.(md|pdf) | (readme([_-]\w+)?|licen[cs]e)(\.txt)?",
    re.IGNORECASE | re.VERBOSE,
)
LONG_ROWS = 10


class Opened(NamedTuple):
    place: str  # of the header
    names: list[str]
    rows: Callable[[dict[str, int]], Rows]  # given the columns that are wanted, with their positions
    counted_in: str = "row"
    sheet: str | None = None
    above: Sequence[Header] | None = None  # the rows above the header; None in JSON and Parquet, which have no header


def tables_in(home: Path) -> list[Path]:
    """The tables in a folder, or the one file. Anything else that could be data is an error, not a smaller data set."""
    if not home.is_dir():
        return [home] if home.exists() else []
    try:
        paths = sorted(path for path in home.iterdir() if not _NOT_DATA.fullmatch(path.name))
    except OSError as error:
        raise UserError(f"Can't read the folder {home} ({brief(error)}). Check its permissions.") from error
    for path in paths:
        if path.is_dir():
            raise UserError(f"{path} is a folder, and isn't searched. Move its tables up to {home}, and the rest out.")
        if plain_suffix(path) not in SUFFIXES:
            raise UserError(
                f"{path} is none of {', '.join(SUFFIXES)}. If it holds data, save that as one of them. "
                "Keep the original out of the task's folder."
            )
    return paths


def read_table(path: Path, columns: Sequence[str], table: TableOptions = PLAIN) -> Iterator[tuple[str, DataRow]]:
    """Each row's needed columns, after the words for where it is, such as 'line 7'."""
    found = open_table(path, columns, table)
    for count, (number, row) in enumerate(found.rows(positions(found.place, found.names, columns))):
        if count == limits.ROWS:
            raise limits.too_many_rows(path)
        yield f"{found.counted_in} {number}", row


def open_table(path: Path, needed: Sequence[str], table: TableOptions) -> Opened:
    """The `needed` columns, if any are known, help to find the header."""
    needed, start = needed if table.header else (), signature(path)
    if start == PARQUET:
        return _parquet(path)
    if start == OLD_WORKBOOK:
        raise UserError(f"{path} is a workbook in the old .xls format. Save it as .xlsx or as CSV.")
    if start != ZIP and plain_suffix(path) in JSON_SUFFIXES:
        return _json(path, table)
    sheet, top = find_sheet(path, table.sheet, needed) if start == ZIP else (None, _first_rows(path, needed, table))
    if not top:
        raise UserError(f"{path} is empty. Copy the file again, or remove it.")
    header, word = find_header(top, needed, table.header), "row" if sheet else "line"
    above = [row for row in top if row.line < header.first_line]

    def rows(wanted: dict[str, int]) -> Rows:
        lines = partial(read_lines, path, table.encoding)
        for row in above:  # sorting a sheet can move its header down among the rows
            if len(row.names) == len(header.names) and row.named > 1 and all(row.names[i] for i in wanted.values()):
                warn(f"{path}, {word} {row.line} is above the header and isn't read. If it is data, move it down.")
                break
        try:
            cells = read_sheet(path, sheet, header) if sheet else read_cells(lines, header)
            yield from _picked(cells, wanted, header.names if table.header else [])
        except ParseError as fault:
            raise UserError(f"{path}, line {fault.line}: {fault.problem}") from None

    place = f"{path}, sheet '{sheet}'" if sheet else path
    return Opened(f"{place}, {word} {header.first_line}", header.names, rows, word, sheet, above)


def signature(path: Path) -> bytes:
    with opened(path) as file:
        return bytes(file.read(4))


def plain_suffix(path: Path) -> str:
    """In lower case and without .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _first_rows(path: Path, needed: Sequence[str], table: TableOptions) -> list[Header]:
    opening, length = list[str](), 0
    for line in islice(read_lines(path, table.encoding), OPENING_ROWS):
        if (length := length + len(line)) > OPENING_CHARACTERS and opening:
            break
        opening.append(line)
    return first_rows(opening, needed)


def _picked(rows: Cells, wanted: dict[str, int], header: list[str]) -> Rows:
    """Yields the wanted cells of each row, but not of a repeated header, which files joined end to end have."""
    names = [(i, folded(name)) for i, name in enumerate(header) if name]
    width = max([*wanted.values(), len(header) - 1]) + 1
    for number, cells in rows:
        if len(cells) < width:
            cells = cells + [""] * width
        if not names or any(len(cells[i]) > len(name) + 8 or folded(cells[i]) != name for i, name in names):
            yield number, {column: cells[i] for column, i in wanted.items()}


def _json(path: Path, table: TableOptions) -> Opened:
    whole = None if is_json_lines(path, table.encoding) else read_json_table(path, table.encoding)
    word = "row" if whole else "line"

    def read() -> Rows:
        return enumerate(whole, start=1) if whole else read_json_lines(path, table.encoding)

    def rows(wanted: dict[str, int]) -> Rows:
        for number, row in read():
            if not all(column in row for column in wanted):
                keys = {folded(key): value for key, value in row.items()}
                if not table.labels_optional:
                    positions(f"{path}, {word} {number}", list(row), list(wanted))
                row = {column: keys.get(folded(column)) for column in wanted}
            yield number, {column: row[column] for column in wanted}

    names = {folded(name): name for _, row in islice(read(), OPENING_ROWS) for name in row}
    if not names:
        raise UserError(f"{path} is empty. Copy the file again, or remove it.")
    return Opened(str(path), list(names.values()), rows, word)


def _parquet(path: Path) -> Opened:
    import pyarrow
    import pyarrow.parquet

    def checked(action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"Can't read {path} as Parquet ({brief(error)}). Copy the file again.") from error

    file = checked(pyarrow.parquet.ParquetFile, path)
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    refuse_over(path, sum(group.total_byte_size for group in groups), limits.FILE_BYTES)
    if file.metadata.num_rows > limits.ROWS:
        raise limits.too_many_rows(path)
    names = file.schema_arrow.names

    def rows(wanted: dict[str, int]) -> Rows:
        batches, number = file.iter_batches(256, columns=[names[i] for i in wanted.values()]), 0
        while (batch := checked(next, batches, None)) is not None:
            for row in batch.to_pylist():
                yield (number := number + 1), {column: _plain(row[names[i]]) for column, i in wanted.items()}

    return Opened(str(path), names, rows)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if value != value else value  # NaN


def find_sheet(path: Path, wanted: str | None, needed: Sequence[str]) -> tuple[str, list[Header]]:
    """Returns the sheet with the table, and its first rows. Short sheets of notes beside it are ignored."""
    found, ranks = {}, {}
    with _workbook(path) as book:
        if wanted and wanted not in (titles := [sheet.title for sheet in book.worksheets]):
            raise unknown(f"sheet of {path}:", wanted, titles)
        for sheet in book.worksheets:
            is_chosen = sheet.title == wanted if wanted else sheet.sheet_state == "visible"
            if is_chosen and (opening := list(islice(_cells(sheet), 2 * HEADER_LINES))):
                width = max(len(cells) for _, cells in opening)
                rows = [Header(n, [*map(str.strip, cells), *[""] * (width - len(cells))], n) for n, cells in opening]
                header, is_long = find_header(rows, needed), len(rows) > LONG_ROWS
                # Two long sheets are both tables, whichever has the better names.
                looks = () if is_long else (count_usual(header.names, []), header.named > 1)
                found[sheet.title], ranks[sheet.title] = rows, (count_needed(header, needed), is_long, looks)
    if len(names := [name for name, rank in ranks.items() if rank == max(ranks.values())]) > 1:
        raise UserError(f"{path} has tables on several sheets: {listed(names)}. Name one with --sheet.")
    return (names[0], found[names[0]]) if names else ("", [])


def read_sheet(path: Path, name: str, header: Header) -> Cells:
    with _workbook(path) as book:
        for number, cells in _cells(book[name]):
            if number > header.line:
                yield number, cells + [""] * (len(header.names) - len(cells))


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    try:
        with path.open("rb") as file:
            unpacked = sum(
                part.file_size for part in zipfile.ZipFile(file).infolist() if part.filename.endswith(".xml")
            )
            refuse_over(path, unpacked, limits.WHOLE_FILE_BYTES, "Save the sheet as CSV UTF-8.")
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it would not keep
                book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            yield book
    except UserError:
        raise
    except Exception as error:  # zip's, XML's and openpyxl's errors share no base class
        raise UserError(
            f"Can't read {path} as an xlsx workbook ({brief(error)}). Save it as .xlsx or CSV, or unpack an archive."
        ) from error


def _cells(sheet: Any) -> Cells:
    sheet.reset_dimensions()  # many programs state a wrong size
    for number, row in enumerate(sheet.iter_rows(), start=1):
        if not is_blank(cells := list(map(_shown, row))):
            yield number, cells


def _shown(cell: Any) -> str:
    if isinstance(value := cell.value, str):
        return re.sub("_x000[dD]_", "\r", value)
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        zeros = cell.number_format if re.fullmatch("0+", cell.number_format) else ""
        return str(int(value)).zfill(len(zeros))
    return "" if value is None else str(value).removesuffix(" 00:00:00")
