"""From a file's bytes to its lines, and from JSON Lines to rows."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cfbench.errors import UserError, brief

Row = dict[str, Any]

_GZIP = b"\x1f\x8b"
_UTF16 = (b"\xff\xfe", b"\xfe\xff")
_ZIP_OR_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_UNDECODED = re.compile("[\udc80-\udcff]")
_decode_json = json.JSONDecoder(parse_constant=lambda _: None).decode  # Python writes a missing value as NaN


def read_lines(path: Path) -> Iterator[str]:
    """With every line ending as a line feed."""
    try:
        with path.open("rb") as file:
            # By content, since browsers unpack a file and keep its name.
            raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            start = raw.peek(4)
            if start.startswith(_ZIP_OR_WORKBOOK):
                raise UserError(f"{path} is a workbook or a zip archive. Save it as CSV in UTF-8, or unpack it.")
            with io.TextIOWrapper(
                raw, "utf-16" if start.startswith(_UTF16) else "utf-8-sig", "surrogateescape"
            ) as text:
                for number, line in enumerate(text, start=1):
                    # UTF-16 without its byte order mark can pass for UTF-8 that is full of zeros.
                    if _UNDECODED.search(line) or (number == 1 and "\0" in line):
                        raise _not_unicode(f"{path}, line {number}")
                    yield line
    except UnicodeDecodeError as error:
        raise _not_unicode(str(path)) from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Can't read {path} ({brief(error)}). Copy the file again.") from error


def _not_unicode(place: str) -> UserError:
    # Windows-1250, Windows-1252 and ISO 8859-2 all decode such a file, each to other letters.
    return UserError(
        f"{place}: not UTF-8 text. Save it as UTF-8 (in Excel, as 'CSV UTF-8'), or convert it from the encoding that "
        "it has. For Slovenian Windows: iconv -f windows-1250 -t utf-8 OLD > NEW"
    )


def read_json_lines(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row with its line's number."""
    # Not through `datasets`: it guesses column types, and would turn a text such as "2020-01-01" into a date.
    for number, line in enumerate(read_lines(path), start=1):
        if not (line := line.lstrip("\ufeff").strip()):  # joined files keep their byte order marks
            continue
        try:
            row = _decode_json(line)
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise UserError(f"{path}, line {number}: not a JSON object. Put one {{...}} on each line.")
        yield number, row
