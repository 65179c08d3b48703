"""Reading a text file as lines, or as JSON rows."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from cfbench.core import limits
from cfbench.core.console import size, warn
from cfbench.core.errors import UserError, brief
from cfbench.data.headers import folded

GZIP = b"\x1f\x8b"
CHUNK_BYTES = 2**20
SAMPLE_BYTES = 200_000
# What spreadsheets write. Among all encodings, a few accents would as likely be taken for Latvian or Greek.
_ENCODINGS = (
    "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp850 cp874 "
    "cp932 cp949 iso8859-2 mac-roman koi8-r gb18030 big5"
)
_INSIDE_ASCII_RUN = re.compile(rb"(?<=[\x00-\x7f]{32})(?:[\x00-\x7f]{32})+(?=[\x00-\x7f]{32})")
_UNDECODED = re.compile("[\udc80-\udcff]")
_GIVE = "Save it as UTF-8 (in Excel, as 'CSV UTF-8'), or name its encoding, as in --encoding cp1252."
DataRow = dict[str, Any]
_decode = json.JSONDecoder(parse_constant=lambda _: None).decode  # Python writes a missing value as NaN
_AS_LINES = "Save it as JSON Lines, with one row on each line."


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Its bytes. Gzip goes by the content, since browsers unpack a file and keep its name."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP) else file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Can't read {path} ({brief(error)}). Copy the file again.") from error


def refuse_over(path: Path, count: int, most: int, fix: str = "Give a random sample of its rows.") -> None:
    if count > most:
        raise UserError(f"{path} holds over {size(most)}, which is the limit for such a file. {fix}")


def read_lines(path: Path, encoding: str | None = None, longest: int = limits.LINE_BYTES) -> Iterator[str]:
    """Yields the decoded lines, each ending in a line feed whatever the file uses."""
    with opened(path) as file:
        status = path.stat()
        refuse_over(path, status.st_size, limits.FILE_BYTES)
        encoding = _encoding_of(path.resolve(), (status.st_size, status.st_mtime_ns), encoding)
        try:
            text = io.TextIOWrapper(file, encoding, "surrogateescape")
            for number, line in enumerate(iter(partial(text.readline, longest), ""), start=1):
                if len(line) == longest:
                    raise UserError(f"{path}, line {number} is over {size(longest)} long. Put each row on a line.")
                if not line.isascii() and _UNDECODED.search(line):
                    raise UserError(f"{path}, line {number}: not {encoding} text. {_GIVE}")
                yield line.removeprefix("\ufeff") if number == 1 else line
        except LookupError:
            raise UserError(f"There is no encoding '{encoding}'. Give one such as utf-8, cp1252 or cp1250.") from None
        except UnicodeError as error:
            raise UserError(f"{path} is not {encoding} text. {_GIVE}") from error


@lru_cache(maxsize=64)
def _encoding_of(path: Path, _version: tuple[int, int], given: str | None) -> str:
    """Returns `given`, or chardet's answer. Reading to the end also finds a file that unpacks beyond the limit."""
    import chardet

    sample, total = b"", 0
    with opened(path) as file:
        while chunk := file.read(CHUNK_BYTES):
            refuse_over(path, total := total + len(chunk), limits.FILE_BYTES)
            # chardet looks only at the start of its input, so plain ASCII, which says nothing, is left out.
            if len(sample) <= SAMPLE_BYTES and not (chunk.isascii() and all(chunk[:2])):  # UTF-16 has zero bytes
                sample += _INSIDE_ASCII_RUN.sub(b"", chunk)
    encoding = given or chardet.detect(sample, include_encodings=_ENCODINGS.split(), compat_names=False)["encoding"]
    if not encoding:
        raise UserError(f"{path} does not look like a text file. {_GIVE}")
    if not given and not encoding.startswith("utf"):
        words = re.findall(r"[^\s,;\"]+", sample[:20_000].decode(encoding, "replace"))
        shown = ", ".join(list(dict.fromkeys(word[:20] for word in words if not word.isascii()))[:6])
        warn(f"{path.name} is not UTF-8, and is read as {encoding}, which gives: {shown}. Is that misspelt? {_GIVE}")
    return encoding


def read_json_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, DataRow]]:
    """Each row with its line's number."""
    # Not through `datasets`: it guesses column types, and would turn a text such as "2020-01-01" into a date.
    for number, line in enumerate(read_lines(path, encoding), start=1):
        if not (line := line.lstrip("\ufeff").strip()):  # joined files keep their byte order marks
            continue
        if not isinstance(row := _value(line), dict):
            raise UserError(f"{path}, line {number}: not a JSON object. Put one {{...}} on each line.")
        yield number, row


def is_json_lines(path: Path, encoding: str | None, key: str | None = None) -> bool:
    """Decides by the content, not the suffix. A lone object whose `key` has a plain value is a row, not a table."""
    with opened(path) as file:
        if file.peek(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
            refuse_over(path, path.stat().st_size, limits.WHOLE_FILE_BYTES, _AS_LINES)
    lines = (line.strip() for line in read_lines(path, encoding, limits.WHOLE_FILE_BYTES) if line.strip())
    first, *second = [*islice(lines, 2)] or [""]
    if not first.startswith(("{", "[")):
        return True
    if not (first.startswith("{") and isinstance(row := _value(first), dict)):
        return False
    return bool(second) or any(folded(k) == key and isinstance(row[k], str | int) for k in row) or not _table_in(row)


def read_json_table(path: Path, encoding: str | None) -> list[DataRow]:
    lines, length = [], 0
    for line in read_lines(path, encoding, limits.WHOLE_FILE_BYTES):
        refuse_over(path, length := length + len(line), limits.WHOLE_FILE_BYTES, _AS_LINES)
        lines.append(line)
    try:
        rows = _table_in(_decode("".join(lines)))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct that line.") from error
    except (RecursionError, ValueError):
        rows = None
    if not rows:
        raise UserError(f'{path} holds no table. Give a list of rows such as {{"text": "…", "label": "…"}}.')
    return rows


def _value(text: str) -> Any:
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        return None


def _table_in(value: Any) -> list[DataRow] | None:
    if isinstance(value, list):
        if all(isinstance(one, str) for one in value):
            return [{"text": one} for one in value]
        if _are_lists(value):
            return [{str(number): cell for number, cell in enumerate(row, start=1)} for row in value]
        return value if all(isinstance(one, dict) for one in value) else None
    if not (isinstance(value, dict) and value):
        return None
    if isinstance(value.get("columns"), list) and _are_lists(value.get("data")):  # pandas' "split"
        return [dict(zip(map(str, value["columns"]), row, strict=False)) for row in value["data"]]
    if all(isinstance(one, dict) for one in value.values()):  # pandas' default has columns of numbered rows
        numbers = dict.fromkeys(number for one in value.values() for number in one)
        if all(map(str.isdecimal, numbers)):
            return [{name: one.get(number) for name, one in value.items()} for number in numbers]
        return list(value.values())
    lists = [one for one in value.values() if isinstance(one, list) and one]
    if wrapped := [one for one in lists if isinstance(one[0], dict)]:
        return _table_in(wrapped[0]) if len(wrapped) == 1 else None
    if len(lists) == len(value) and len(set(map(len, lists))) == 1:
        return [dict(zip(value, row, strict=True)) for row in zip(*lists, strict=True)]
    return None


def _are_lists(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(one, list) for one in value)
