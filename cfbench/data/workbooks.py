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
from cfbench.data.headers import HEADER_LINES, Header, is_blank, likelihood, listed
from cfbench.data.lines import refuse_over
from cfbench.errors import UserError, brief, unknown

LONG_ROWS = 10


def find_sheet(path: Path, wanted: str | None, needed: Sequence[str]) -> tuple[str, Header]:
    """The sheet with the likeliest header. Notes and charts beside it don't count, but a second table does."""
    found = {}
    with _workbook(path) as book:
        sheets = [
            sheet for sheet in book.worksheets if (sheet.title == wanted if wanted else sheet.sheet_state == "visible")
        ]
        if wanted and not sheets:
            raise unknown(f"sheet of {path}:", wanted, book.sheetnames)
        for sheet in sheets:
            opening = list(islice(_cells(sheet), 2 * HEADER_LINES))
            width = max((len(cells) for _, cells in opening), default=0)
            rows = [cells + [""] * (width - len(cells)) for _, cells in opening]
            headers = [
                Header(number, [name.strip() for name in row], number)
                for (number, _), row in zip(opening, rows, strict=True)
            ]
            ranked = [(likelihood(one, rows[i + 1 :], needed), one) for i, one in enumerate(headers[:HEADER_LINES])]
            if ranked:
                rank, header = max(ranked, key=lambda pair: pair[0])
                # Two sheets of some length are both tables, whichever has the better names.
                is_long = len(rows) > LONG_ROWS
                found[sheet.title] = (rank.needed_names, is_long, () if is_long else rank), header
    if not found:
        raise UserError(f"{path} is empty. Copy the file again, or remove it.")
    best = max(rank for rank, _ in found.values())
    if len(names := [name for name, (rank, _) in found.items() if rank == best]) > 1:
        raise UserError(f"{path} has tables on several sheets: {listed(names)}. Name one with --sheet.")
    return names[0], found[names[0]][1]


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
