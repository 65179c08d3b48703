"""Where things are kept, and writing them so that a crash leaves no half file."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs

from cfbench.errors import UserError

OTHER_CACHE = "Set CFBENCH_CACHE_DIR to a folder that you can write to."


def cache_dir() -> Path:
    return Path(os.environ.get("CFBENCH_CACHE_DIR") or platformdirs.user_cache_dir("cfbench")).expanduser()


def trained_dir() -> Path:
    return cache_dir() / "trained"


def ensure_writable(folder: Path, fix: str) -> None:
    """Make the folder and try it, so that a long run doesn't find out at its end."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Can't write to {folder} ({error.strerror}). {fix}") from error


@contextmanager
def written_atomically(path: Path) -> Iterator[BinaryIO]:
    """Whoever writes a file that others may write too holds a lock, so a killed run's leftover can be reused."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    with written_atomically(path) as file:
        file.writelines(part.encode() for part in ([text] if isinstance(text, str) else text))


def file_name(name: str) -> str:
    """A form of the name that every file system takes."""
    return re.sub(r"[^\w.=+-]+", "-", name).strip(".-") or "unnamed"
