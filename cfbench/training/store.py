"""Trained models in the cache. Each is filed under the recipe that made it, and is there whole or not at all."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from cfbench.console import note, warn
from cfbench.errors import UserError
from cfbench.models.files import folder_digest
from cfbench.storage import OTHER_CACHE, ensure_writable, write_atomically

if TYPE_CHECKING:
    from cfbench.training.recipes import Course

FORMAT_VERSION = 1
MANIFEST = "cfbench.json"


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """What cfbench wrote beside a model that it trained, or None."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        is_newer = manifest["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise UserError(f"{folder} was written by a newer cfbench. Upgrade cfbench to use it.")
    return manifest


def find_or_train(course: "Course", train: Callable[[Path], dict[str, Any]]) -> Path:
    """The course's folder. `train` saves a missing model into a folder, and returns its log."""
    folder = course.folder
    ensure_writable(folder.parent, OTHER_CACHE)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        note(f"Another run is training this {course.name}; waiting for it.")
        lock.acquire()
    try:
        if not is_whole(folder):
            _train_into(course, train)
    finally:
        lock.release()
    return folder


def is_whole(folder: Path) -> bool:
    manifest = read_manifest(folder)
    return manifest is not None and manifest.get("files") == folder_digest(folder, without=MANIFEST)


def _train_into(course: "Course", train: Callable[[Path], dict[str, Any]]) -> None:
    folder, recipe = course.folder, course.stored_recipe
    if folder.exists():
        warn(f"The trained model in {folder} is damaged, and is replaced.")
    note(f"Training a {course.name} from {recipe['model']}, since the cache has none. It is kept in {folder}")
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    log = train(partial)
    manifest = {"format_version": FORMAT_VERSION, "recipe": recipe, "log": log, "files": folder_digest(partial)}
    write_atomically(partial / MANIFEST, json.dumps(manifest, indent=2))
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
    course.checkpoint.unlink(missing_ok=True)
