"""Where things are kept, and writing them so that a crash leaves no half file."""

import os
import re
import tempfile
from pathlib import Path

import platformdirs

from cfbench.errors import UserError


def cache_dir() -> Path:
    return Path(os.environ.get("CFBENCH_CACHE_DIR") or platformdirs.user_cache_dir("cfbench")).expanduser()


def ensure_writable(folder: Path, fix: str) -> None:
    """Make the folder and try it, so that a long run doesn't find out at its end."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Can't write to {folder} ({error.strerror}). {fix}") from error


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def file_name(name: str) -> str:
    """A form of the name that every file system takes."""
    return re.sub(r"[^\w.=+-]+", "-", name).strip(".-") or "unnamed"
