"""The code behind a method. Its stored attributions are good only while none of that has changed."""

import ast
import importlib.metadata
import importlib.util
import json
import sys
from collections.abc import Iterator
from functools import cache
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from cfbench.digests import digest


class Source(NamedTuple):
    digest: str  # of the method's file, and of the files outside installed packages that it imports, at any depth
    libraries: dict[str, str]  # the versions of the installed packages that they import


@cache
def built_in_sources() -> dict[str, str]:
    """For the digest of each built-in method file as shipped, the digest that results and the cache know it by.

    The second stays when a file is edited without changing its scores, so that stored results remain valid. A file
    that a user has edited is in no entry, and counts as other code.
    """
    entries = json.loads((resources.files("cfbench.methods") / "sources.json").read_bytes())
    return {entry["shipped"]: entry["recorded_as"] for entry in entries.values()}


def read_source(*files: Path) -> Source:
    texts: dict[Path, str] = {}
    libraries = {}
    waiting = [file.resolve() for file in files]
    while waiting:
        if (path := waiting.pop()) in texts:
            continue
        texts[path] = path.read_text(encoding="utf-8-sig", errors="replace")
        for level, names in _imports(texts[path]):
            if level:
                waiting += _files_along(path.parents[min(level, len(path.parents)) - 1], names)
            elif names[:2] == ["cfbench", "methods"]:  # the rest of cfbench goes by the versions in cache/keys.py
                waiting += _files_along(Path(str(resources.files("cfbench.methods"))).resolve(), names[2:])
            elif names[0] not in (*sys.stdlib_module_names, "cfbench", "__main__"):
                for folder in _folders_holding(names[0]):
                    if folder.name in ("site-packages", "dist-packages"):
                        libraries[names[0]] = _version(names[0])
                    else:
                        waiting += _files_along(folder, names)
    return Source(digest(*sorted(texts.values())), libraries)


def _imports(text: str) -> Iterator[tuple[int, list[str]]]:
    """The leading dots and the dotted name of every import, also of those inside functions."""
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):  # the method will meet that itself, if it does import the file
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)


def _folders_holding(name: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return [Path(place).resolve().parent for place in places if place and not place.endswith("__init__.py")]


def _files_along(folder: Path, names: list[str]) -> list[Path]:
    stems = [folder.joinpath(*names[: depth + 1]) for depth in range(len(names))]
    return [path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()]


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:  # installed under another name, which is slower to find
        return ",".join(map(importlib.metadata.version, importlib.metadata.packages_distributions().get(name, [])))
