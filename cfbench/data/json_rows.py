"""Rows from JSON Lines, and from the shapes in which programs write a table as one JSON value."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from cfbench.data import limits
from cfbench.data.headers import folded
from cfbench.data.lines import opened, read_lines, refuse_over
from cfbench.errors import UserError

Row = dict[str, Any]

_decode = json.JSONDecoder(parse_constant=lambda _: None).decode  # Python writes a missing value as NaN
_AS_LINES = "Save it as JSON Lines, with one row on each line."


def read_json_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Row]]:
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


def read_json_table(path: Path, encoding: str | None) -> list[Row]:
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


def _table_in(value: Any) -> list[Row] | None:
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
