"""From the methods that a user named to methods with their options set and their identity known."""

import ast
import hashlib
import importlib.metadata
import importlib.util
import inspect
import json
import os
import re
import sys
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from cfbench.attribution.registry import Method, Passes, is_name
from cfbench.attribution.score_files import ScoreFile, read_score_file
from cfbench.config.profile import PredictorSpec, Profile
from cfbench.config.settings import NameWithOptions
from cfbench.config.task import Task
from cfbench.core.console import note
from cfbench.core.digests import digest
from cfbench.core.errors import UserError, brief, unknown
from cfbench.predictors.user_functions import is_function

# An editor's label never begins with a colon.
DONORS = ":donors"
NO_MODEL = "A plain function has no tokens, gradients or layers."
SLOW = "Sampling with a generator or donors takes hours, so ask for that by name."


def generator_label(name: str) -> str:
    return f":generator {name}"


@dataclass(frozen=True)
class ChosenMethod:
    label: str
    method: Method
    options: dict[str, Any]
    identity: dict[str, Any]  # taken at once, since the method's file may be edited while the run goes on
    depends_on: dict[str, str] = field(default_factory=dict)  # library versions, and hashes of files that options name
    file: ScoreFile | None = None  # where its scores were computed elsewhere
    is_built_in: bool = False  # and unedited, so that it is known to leave the model as it was

    @property
    def resource(self) -> str | None:
        """The label of what it uses besides the predictor."""
        return generator_label(self.generator) if self.generator else self.method.uses and DONORS

    @property
    def generator(self) -> str | None:
        return str(self.options["generator"]) if self.method.uses == "generator" else None

    def passes(self, units: int) -> Passes | None:
        try:
            return Passes(*self.method.passes(units, **self.options)) if self.method.passes else None
        except (Exception, SystemExit) as error:
            raise UserError(
                f"The 'passes' of {self.label} fails ({brief(error)}). It must take the number of units and the "
                "method's options, and return a cfbench.Passes."
            ) from error

    def rows(self, units: int) -> int:
        """Its cost in forward passes. A method that doesn't say is taken to be like erasure."""
        passes = self.passes(units)
        return passes.scores + 3 * passes.gradients + passes.fills if passes else units


def chosen_method(label: str, method: Method, options: dict[str, Any]) -> ChosenMethod:
    if method.in_memory:  # so its stored scores are never used again
        source = MethodSource(
            digest(inspect.unwrap(method.function).__code__.co_code.hex()), {"call": uuid.uuid4().hex}
        )
    else:
        source = read_source(method.file, *filter(None, [method.marked_in]))
    recorded = built_in_sources().get(source.digest)
    identity = {
        "name": method.name,
        "version": method.version,
        "source": recorded or source.digest,
        "options": {key: _printable_value(value) for key, value in options.items()},
    }
    return ChosenMethod(
        label, method, options, identity, source.libraries | _files_named(options), None, bool(recorded)
    )


def _files_named(options: dict[str, Any]) -> dict[str, str]:
    hashes = {}
    for name, value in options.items():
        if isinstance(value, str | Path) and os.path.isfile(value):  # noqa: PTH113 (it takes any text)
            with Path(value).open("rb") as file:
                hashes[f"option {name}"] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def _printable_value(value: Any) -> Any:
    """The same in every process: a default that is a function or an object prints with its address."""
    if isinstance(value, int | float | str | None):
        return value
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(sorted(value, key=repr) if isinstance(value, Set) else value))


def choose_methods(
    choices: Sequence[NameWithOptions],
    known: dict[str, Method],
    profile: Profile,
    task: Task,
    predictor: PredictorSpec | None = None,
    without_resources: bool = False,
    skips_misfits: bool = False,
) -> list[ChosenMethod]:
    """`predictor` takes the profile's place. Where `without_resources`, 'all' is those that need no generator or donors."""
    predictor = predictor or profile.predictor
    chosen, left_out = {}, defaultdict(list)
    for asked in choices:
        for choice in [NameWithOptions(name) for name in sorted(known)] if asked.label == "all" else [asked]:
            if choice.name not in known:
                raise unknown("method", choice.name, known)
            method = known[choice.name]
            options = method.options(profile.method_options.get(choice.name, {}) | choice.options)
            one = chosen_method(choice.label, method, options)
            misfit, slow = _misfit(method, predictor), SLOW * bool(without_resources and method.uses)
            lack = misfit or _lack(one, profile, task)
            reason = misfit or slow or lack or method.only_by_name
            if (reason and choice is not asked) or (misfit and (skips_misfits or misfit == NO_MODEL)):
                left_out[reason].append(choice.label)
            elif lack:
                raise UserError(f"{choice.label} can't run: {lack}")
            else:
                chosen[choice.label] = one
    for reason, labels in left_out.items():
        if labels := [label for label in labels if label not in chosen]:
            note(f"Leaving out {', '.join(labels)} on {task.task}. {reason}")
    return list(chosen.values())


def _misfit(method: Method, predictor: PredictorSpec) -> str:
    if is_function(predictor.model):
        return NO_MODEL * ("function" not in method.predictors or bool(method.architectures))
    if not method.is_choosy:  # finding out may take a question to the hub
        return ""
    from cfbench.predictors.source import resolve_source

    source = resolve_source(predictor)
    if source.family not in method.predictors:
        return f"It takes a {' or '.join(method.predictors)} predictor, and {source.model} is a {source.family} one."
    if method.architectures and source.architecture not in method.architectures:
        return f"{source.model} has the architecture '{source.architecture}', not {', '.join(method.architectures)}."
    return ""


def _lack(chosen: ChosenMethod, profile: Profile, task: Task) -> str:
    if chosen.generator and chosen.generator not in profile.generators:
        return f"{unknown('generator', chosen.generator, profile.generators)} The profile's 'generators' names them."
    is_tuned = chosen.generator and profile.generators[chosen.generator].training
    if (is_tuned or chosen.resource == DONORS) and not task.training_split:
        return f"There are no training texts. Add a 'training_split' to the task '{task.task}'."
    return ""


class MethodSource(NamedTuple):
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


def read_source(*files: Path) -> MethodSource:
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
    return MethodSource(digest(*sorted(texts.values())), libraries)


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


def outside_methods(given: Sequence[str], taken: Collection[str]) -> list[ChosenMethod]:
    """Each is FILE or NAME=FILE. The names of methods are `taken`: a file must not pass for one of them."""
    chosen: dict[str, ChosenMethod] = {}
    for text in dict.fromkeys(given):
        name, path = _named(text, taken)
        if name in chosen:
            raise UserError(f"Two files of scores are called '{name}'. Name one, as in --attributions other={path}")
        file = read_score_file(path)
        method = Method(name, _from_a_file, batched=False, version=1, passes=lambda units: Passes())
        chosen[name] = ChosenMethod(name, method, {}, {"name": name, "file": file.digest}, file=file)
    return list(chosen.values())


def _named(text: str, taken: Collection[str]) -> tuple[str, Path]:
    name, equals, rest = text.partition("=")
    if not (is_named := equals and not Path(text).exists()):
        name, rest = re.sub(r"(\.samples)?(\.\w+)?(\.gz)?$", "", Path(text).name, count=1), text
        name = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "scores"
    if not (path := Path(rest).expanduser()).is_file():
        raise UserError(f"There is no file {path}. 'cfbench export' writes the rows that it needs to hold.")
    if is_named and (name in taken or not is_name(name)):
        raise UserError(
            f"'{name}' can't name the scores in {path}. Use letters, digits and hyphens, and no method's name."
        )
    return (f"{name}-file" if name in taken or not is_name(name) else name), path


def _from_a_file(_item: object) -> None:
    """Scores that were computed elsewhere."""
    raise AssertionError("they are read, and never computed")
