"""Reading YAML files with `include`, and validating them against a schema with one clear error message."""

import re
from collections.abc import Iterable
from copy import deepcopy
from functools import cache, lru_cache
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from cfbench.core.errors import UserError, unknown

MAX_YAML_BYTES = 1_000_000
MAX_YAML_DEPTH = 50
MAX_YAML_VALUES = 100_000  # counted with aliases expanded


class Schema(BaseModel):
    """The base of all configuration models. They are immutable and refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


S = TypeVar("S", bound=BaseModel)


class _StrictConstructor(yaml.constructor.SafeConstructor):
    """Refuses repeated keys, and keeps `yes`, `no` and `true` as text, because they are often labels."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_StrictConstructor.add_constructor("tag:yaml.org,2002:bool", lambda loader, node: node.value)


class _UserFileLoader(_StrictConstructor, yaml.SafeLoader):
    """Checks the limits on depth and size before any alias or merge key is expanded."""

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > MAX_YAML_DEPTH:
            raise _TooLarge(f"is nested over {MAX_YAML_DEPTH} levels deep. Flatten it.")
        super().fetch_more_tokens()

    def construct_document(self, node: yaml.Node) -> Any:
        waiting, count = [node], 0
        while waiting:
            if isinstance(current := waiting.pop(), yaml.CollectionNode):
                if (count := count + len(current.value)) > MAX_YAML_VALUES:
                    raise _TooLarge(f"expands to over {MAX_YAML_VALUES:,} values. Remove its nested aliases.")
                waiting += chain(*current.value) if isinstance(current, yaml.MappingNode) else current.value
        return super().construct_document(node)


class _TooLarge(Exception):
    pass


class _BuiltinLoader(_StrictConstructor, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Uses the C parser, which is ten times as fast. Deep nesting would crash it, so it reads only built-in files."""


@cache
def builtin_folder() -> Path:
    return Path(str(resources.files("cfbench.tasks")))


def suite_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_suite_folder().glob("*.yaml"))}


@cache
def _suite_folder() -> Path:
    return Path(str(resources.files("cfbench.suites")))


def yaml_files(builtin: Path | None, include_paths: Iterable[Path], *keys: str) -> list[Path]:
    """Returns the YAML files that have one of these top-level keys. Other YAML in a user's folder is ignored."""
    paths = sorted(builtin.iterdir()) if builtin else []
    for folder in include_paths:
        candidates = sorted(folder.rglob("*.[yY]*[lL]"))
        paths += [
            path for path in candidates if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        ]
    key_line = re.compile(rf"""^\W*({"|".join(keys)})['"]?\s*:""".encode(), re.MULTILINE)
    yamls = (path for path in paths if path.suffix.lower() in (".yaml", ".yml") and path.is_file())
    return [path for path in yamls if key_line.search(_opening(path))]


def _opening(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_YAML_BYTES).replace(b"\0", b"")  # without its zeros, UTF-16 reads like ASCII


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_YAML_BYTES:
            raise UserError(f"{path} is over {MAX_YAML_BYTES:,} bytes, too large for a task or profile file.")
        is_builtin = path.parent in (builtin_folder(), builtin_folder() / "profiles", _suite_folder())
        content = deepcopy(_parsed(path.read_bytes(), is_builtin))
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, and quote values that hold ': ' or begin with '{'."
        raise UserError(f"{path}{line}: not valid YAML ({error.problem}). {fix}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except _TooLarge as error:
        raise UserError(f"{path} {error}") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply for a task or profile file.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold 'key: value' lines.")
    return content


@lru_cache(maxsize=128)
def _parsed(content: bytes, is_builtin: bool) -> Any:
    """Parses YAML, with a cache because files are read many times. Given bytes, PyYAML detects byte order marks."""
    return yaml.load(content, _BuiltinLoader if is_builtin else _UserFileLoader)


def read_with_includes(path: Path, builtin: Path) -> list[tuple[Path, dict[str, Any]]]:
    """Returns (path, content) for every file that `path` includes, followed by the file itself.

    An include is looked up next to the including file first, and then in `builtin`.
    """
    layers: dict[Path, tuple[Path, dict[str, Any]]] = {}

    def add(path: Path, including: set[Path]) -> None:
        content = read_yaml(path)
        names, including = content.pop("include", None) or [], including | {path.resolve()}
        for name in names if isinstance(names, list) else [names]:
            candidates = [other for other in (path.parent / str(name), builtin / str(name)) if other.is_file()]
            acyclic = [other for other in candidates if other.resolve() not in including]
            if not acyclic:
                problem = "includes it in turn" if candidates else "is neither beside it nor built in"
                raise UserError(f"{path} includes '{name}', which {problem}. Correct its 'include'.")
            if acyclic[0].resolve() not in layers:
                add(acyclic[0], including)
        layers[path.resolve()] = (path, content)

    add(path, set())
    return list(layers.values())


def validated(schema: type[S], content: Any, source: str) -> S:
    """Builds `schema` from `content`, or raises a UserError that names `source` and one problem."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        # A misspelt key is reported as both unknown and missing. The unknown key is the more useful report.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        location = [str(part) for part in problem["loc"]]
        if problem["type"] == "extra_forbidden":
            message = str(unknown("key", location[-1], _keys_at(schema, location[:-1])))
        elif problem["type"] == "missing":
            message = f"The key '{'.'.join(location)}' is missing. Add it."
        else:
            where = f"'{'.'.join(location)}': " if location else ""
            message = f"{where}{problem['msg'].removeprefix('Value error, ')}."
        raise UserError(f"{source}: {message}") from error


def _keys_at(schema: type[BaseModel], location: Iterable[str]) -> list[str]:
    """Returns the keys that are allowed at a nested location in the schema."""
    for part in location:
        if field := schema.model_fields.get(part):
            options = [field.annotation, *get_args(field.annotation)]
            schema = next((kind for kind in options if isinstance(kind, type) and issubclass(kind, BaseModel)), schema)
    return list(schema.model_fields)


def overlay(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merges nested settings. A section that names a `model` is replaced whole, since the old settings may not fit."""
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict) and "model" not in value
        merged[key] = overlay(base[key], value) if nested else value
    return merged
