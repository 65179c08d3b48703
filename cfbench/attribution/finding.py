"""Finding methods: the built-in ones, those of installed packages, and those in the user's folders."""

import importlib
import importlib.metadata
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from cfbench.attribution.registry import Method, method_of
from cfbench.console import warn
from cfbench.digests import digest
from cfbench.errors import UserError, brief

ENTRY_POINTS = "cfbench.methods"


def find_methods(include_paths: Sequence[Path] = (), in_memory: Iterable[Method] = ()) -> dict[str, Method]:
    builtin = importlib.import_module("cfbench.methods")
    names = [f"{builtin.__name__}.{module.name}" for module in pkgutil.iter_modules(builtin.__path__)]
    included = (import_file(path) for folder in include_paths for path in method_files(folder))
    methods = methods_in([*map(importlib.import_module, names), *_installed(), *included])
    for own in in_memory:
        if methods.setdefault(own.name, replace(own, in_memory=True)).function is not own.function:
            raise UserError(f"There is a method '{own.name}' already. Give yours another name.")
    return methods


def methods_in(holders: Iterable[Any]) -> dict[str, Method]:
    """Each holder is a module, or a method's function."""
    methods: dict[str, Method] = {}
    for holder in holders:
        for found in filter(
            None, map(method_of, vars(holder).values() if isinstance(holder, ModuleType) else [holder])
        ):
            earlier = methods.setdefault(found.name, found)
            if earlier.function.__code__ != found.function.__code__:
                raise UserError(f"The method '{found.name}' is in {earlier.file} and in {found.file}. Rename one.")
    return methods


def _installed() -> Iterator[Any]:
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        if holder := _loaded(entry):
            yield holder


@cache
def _loaded(entry: importlib.metadata.EntryPoint) -> Any:
    """One broken package must not take every other method with it."""
    try:
        if methods_in([holder := entry.load()]):
            return holder
        problem = "it has no @method"
    except (Exception, SystemExit) as error:
        problem = brief(error)
    warn(f"The entry point {entry.name} = {entry.value} gives no method ({problem}). Repair or remove its package.")
    return None


def method_files(folder: Path) -> list[Path]:
    """Only files that use the decorator, since importing a user's other scripts would run them."""
    paths = sorted([*folder.glob("*.py"), *folder.glob("[!.]*/*.py")])
    return [path for path in paths if re.search(rb"^\s*@(\w+\.)?method\b", path.read_bytes(), re.MULTILINE)]


def import_file(path: Path) -> ModuleType:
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
