"""From a file's bytes to its lines."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from cfbench.console import size, warn
from cfbench.data import limits
from cfbench.errors import UserError, brief

GZIP, ZIP, PARQUET, OLD_WORKBOOK = b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0"
CHUNK_BYTES = 2**20
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
# What spreadsheets write. Among all that exist, a few accents would as likely be taken for Latvian or Greek.
_LEGACY = [f"cp{page}" for page in (1250, 1251, 1252, 1253, 1254, 1255, 1256, 850, 874, 932, 949)]
_LEGACY += ["iso8859-2", "mac-roman", "koi8-r", "gb18030", "big5", "utf-16-le", "utf-16-be"]
_UNDECODED = re.compile("[\udc80-\udcff]")
_GIVE = "Save it as UTF-8 (in Excel, as 'CSV UTF-8'), or name its encoding, as in --encoding cp1252."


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
    """With every line ending as a line feed."""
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
                    raise UserError(f"{path}, line {number}: not {encoding.removesuffix('-sig')} text. {_GIVE}")
                yield line
        except UnicodeError as error:
            raise UserError(f"{path} is not {encoding} text. {_GIVE}") from error


@lru_cache(maxsize=64)
def _encoding_of(path: Path, _version: tuple[int, int], given: str | None) -> str:
    """From one quick look at all of the file, which also finds one that unpacks beyond the limit."""
    odd, total, decoder = b"", 0, codecs.getincrementaldecoder("utf-8")("surrogateescape")
    sound = broken = 0  # characters beyond ASCII that are UTF-8, and bytes that are not
    with opened(path) as file:
        start = file.peek(4)[:256]
        while chunk := file.read(CHUNK_BYTES):
            refuse_over(path, total := total + len(chunk), limits.FILE_BYTES)
            if len(odd) < CHUNK_BYTES and not chunk.isascii():
                bad = len(_UNDECODED.findall(text := decoder.decode(chunk)))
                sound, broken = sound + len(text) - len(text.encode("ascii", "ignore")) - bad, broken + bad
                odd += b"\n".join(line for line in chunk.splitlines() if not line.isascii()) if bad else b""
    if start.startswith((ZIP, PARQUET, OLD_WORKBOOK)):
        raise UserError(f"{path} is a workbook or an archive. Save it as .xlsx or as CSV, or unpack it.")
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if given:
        return _known(given)
    if b"\0" in start.partition(b"\n")[0]:  # UTF-16 without its mark can pass for UTF-8 that is full of zeros
        return _guessed(path, start)
    return "utf-8-sig" if sound >= broken else _guessed(path, odd)  # a stray byte in UTF-8 is reported by its line


def _known(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise UserError(f"There is no encoding '{encoding}'. Give one such as utf-8, cp1252 or cp1250.") from None
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


def _guessed(path: Path, sample: bytes) -> str:
    """The bytes can't prove it, so the guess is shown with words to judge it by."""
    import chardet

    if not (encoding := chardet.detect(sample, include_encodings=_LEGACY, no_match_encoding="cp1252")["encoding"]):
        raise UserError(f"{path} is not a text file. Give a CSV, JSON, Parquet or xlsx file.")
    words = [
        word for word in re.findall(r"[^\s,;\"]+", sample[:20_000].decode(encoding, "replace")) if not word.isascii()
    ]
    shown = ", ".join(word[:20] for word in list(dict.fromkeys(words))[:6])
    doubt = f", which gives: {shown}. If that is misspelt, name the encoding, as in --encoding cp1250" * bool(shown)
    warn(f"{path.name} is not UTF-8, and is read as {encoding}{doubt}.")
    return encoding
