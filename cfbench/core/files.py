"""The cache folder, safe ways to write files, and importing a user's Python file."""

import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

import platformdirs
from filelock import FileLock

from cfbench.core.digests import digest
from cfbench.core.errors import UserError, brief

OTHER_CACHE = "Set CFBENCH_CACHE_DIR to a folder that you can write to."


def cache_dir() -> Path:
    return Path(os.environ.get("CFBENCH_CACHE_DIR") or platformdirs.user_cache_dir("cfbench")).expanduser()


def trained_dir() -> Path:
    return cache_dir() / "trained"


def ensure_writable(folder: Path, fix: str) -> None:
    """Creates the folder and tests writing to it, so that a long run does not fail at its very end."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Can't write to {folder} ({error.strerror}). {fix}") from error


@contextmanager
def written_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` when the block succeeds.

    The temporary name is fixed, so the next run overwrites whatever a killed run left. Callers must therefore hold a
    lock if other processes may write the same path.
    """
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
    """Turns a name into one that is valid on every file system."""
    return re.sub(r"[^\w.=+-]+", "-", name).strip(".-") or "unnamed"


def import_file(path: Path) -> ModuleType:
    """Imports a Python file under a module name that is unique to its path."""
    spec = importlib.util.spec_from_file_location(f"cfbench_included_{digest(str(path.resolve()))}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import the files beside it
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"Can't load the method file {path} ({brief(error)}). Correct it or move it away.") from error
    return module


def write_own_files(output: Path, files: Mapping[str, bytes], kind: str, is_stale: Callable[[str], bool]) -> list[Path]:
    """Writes generated files into `output`, and refuses to overwrite any file that cfbench did not write.

    A hidden list in the folder records the files written by this `kind` of command. Listed files that are not written
    again are deleted if `is_stale` returns True for them.
    """
    listing = output / f".cfbench-{kind}"
    with FileLock(output / f"{listing.name}.lock"):
        written_before = set(listing.read_text("utf-8").splitlines()) if listing.exists() else set()
        if foreign := [name for name in files if name not in written_before and (output / name).exists()]:
            raise UserError(
                f"{output / foreign[0]} exists and is not from a {kind}. Give another folder with --output."
            )
        stale = {name for name in written_before - files.keys() if is_stale(name) and ".." not in Path(name).parts}
        for name in stale:
            (output / name).unlink(missing_ok=True)
        write_atomically(listing, (f"{name}\n" for name in sorted(written_before - stale | files.keys())))
        for name, content in files.items():
            with written_atomically(output / name) as file:
                file.write(content)
    return [output / name for name in files]
