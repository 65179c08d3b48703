"""The cells of an xlsx file, as the text that a spreadsheet shows."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from cfbench.data import limits
from cfbench.data.delimited import Cells
from cfbench.data.headers import HEADER_LINES, Header, count_needed, count_usual, find_header, is_blank, listed
from cfbench.data.lines import refuse_over
from cfbench.errors import UserError, brief, unknown

LONG_ROWS = 10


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
