"""The cache's files: listing and removing them."""

import shutil
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from cfbench.cache.work import Work
from cfbench.console import warn
from cfbench.storage import trained_dir
from cfbench.training.store import read_manifest


class Stored(NamedTuple):
    path: Path
    description: str
    size: int


def trained_models() -> list[Stored]:
    stored = []
    for path in sorted(trained_dir().glob("*")):
        if path.suffix != ".lock":
            manifest = read_manifest(path)
            description = "checkpoint" if path.suffix == ".checkpoint" else "unfinished"
            if manifest:
                description = f"{manifest['recipe']['model']}, {manifest['log']['steps']:,} steps"
            files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
            stored.append(Stored(path, description, sum(file.stat().st_size for file in files)))
    return stored


def remove_trained() -> int:
    """All but those that a run is training now. Returns how many went."""
    removed = 0
    for path in (one.path for one in trained_models()):
        try:
            with FileLock(trained_dir() / f"{path.name.lstrip('.').partition('.')[0]}.lock", blocking=False):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            removed += 1
        except Timeout:
            warn(f"A run is training {path.name}, so it stays.")
    return removed


def remove_leftovers() -> None:
    work = Work().path
    for path in work.parent.glob(f"{work.stem}.damaged-*"):
        path.unlink()
