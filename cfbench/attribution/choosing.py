"""Choosing a run's methods: setting their options, leaving out those that can't run, and identifying their code.

A method's identity goes into results and cache keys. It includes a digest of the method's source, so that editing a
method invalidates its stored scores.
"""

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
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from cfbench.attribution.registry import Method, Passes, in_plural, is_name
from cfbench.attribution.score_files import ScoreFile, read_score_file
from cfbench.attribution.transfer_models import transfer_model
from cfbench.config.profile import PredictorSpec, Profile
from cfbench.config.settings import NameWithOptions
from cfbench.config.task import Task
from cfbench.core.console import note
from cfbench.core.digests import digest
from cfbench.core.errors import UserError, brief, unknown
from cfbench.predictors.source import has_tokens, resolve_source

# Labels of resources start with a colon, so that they can't clash with an editor's label.
DONORS, LEXICON, PARENT = ":donors", ":lexicon", ":parent"
NO_MODEL = "A plain function has no tokens, gradients or layers."
SLOW = "Sampling with a generator or donors takes hours, so ask for that by name."
FOR_CONTEXTS = "The methods for contexts run on a task with labels only if you name them."


def generator_label(name: str) -> str:
    return f":generator {name}"


@dataclass(frozen=True)
class ChosenMethod:
    """A method with its options set."""

    label: str  # as the user wrote it, such as "ig:steps=20"
    method: Method
    options: dict[str, Any]
    identity: dict[str, Any]  # computed at the start, because the method's file may be edited during the run
    depends_on: dict[str, str] = field(default_factory=dict)  # library versions, and hashes of files that options name
    file: ScoreFile | None = None  # only if its scores were computed elsewhere
    is_built_in: bool = False  # built in and unedited, so it is known to leave the model unchanged
    other_model: PredictorSpec | None = None  # a model that it explains in the predictor's place
    other_method: "ChosenMethod | None" = None  # and the method that does that

    @property
    def resource(self) -> str | None:
        """The label of what it uses besides the predictor, if anything."""
        if self.generator:
            return generator_label(self.generator)
        if self.method.uses == "other_model":
            return f":model {self.options['model']}"
        return {"donors": DONORS, "lexicon": LEXICON, "parent": PARENT}.get(self.method.uses or "")

    @property
    def generator(self) -> str | None:
        return str(self.options["generator"]) if self.method.uses == "generator" else None

    def passes(self, units: int) -> Passes | None:
        """Return the model calls that it declares for a text with this many units, if it declares any."""
        try:
            return Passes(*self.method.passes(units, **self.options)) if self.method.passes else None
        except (Exception, SystemExit) as error:
            raise UserError(
                f"The 'passes' of {self.label} fails ({brief(error)}). It must take the number of units and the "
                "method's options, and return a cfbench.Passes."
            ) from error

    def rows(self, units: int) -> int:
        """Estimate its cost in forward passes. A method without `passes` is assumed to cost as much as erasure."""
        if self.other_method:
            return self.other_method.rows(units)
        passes = self.passes(units)
        return passes.scores + 3 * passes.gradients + passes.fills if passes else units


def chosen_method(label: str, method: Method, options: dict[str, Any]) -> ChosenMethod:
    """Work out the identity of a method with these options."""
    if method.in_memory:  # a random dependency keeps its cached scores from ever being reused
        source = MethodSource(
            digest(inspect.unwrap(method.function).__code__.co_code.hex()), {"call": uuid.uuid4().hex}
        )
    else:
        source = read_source(method.file, *filter(None, [method.marked_in]))
    identity = {
        "name": method.name,
        "version": method.version,
        "source": source.digest,
        "options": {key: _printable_value(value) for key, value in options.items()},
    }
    is_built_in = any(entry["recorded_as"] == source.digest for entry in _built_in_sources())
    depends_on = source.libraries | _files_named(options)
    return ChosenMethod(label, method, options, identity, depends_on, is_built_in=is_built_in)


def _files_named(options: dict[str, Any]) -> dict[str, str]:
    """Hash every file whose path is the value of an option."""
    hashes = {}
    for name, value in options.items():
        if isinstance(value, str | Path) and os.path.isfile(value):  # noqa: PTH113 (Path rejects some texts)
            with Path(value).open("rb") as file:
                hashes[f"option {name}"] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def _printable_value(value: Any) -> Any:
    """Return a form of an option's value that is the same in every process: sets are sorted, addresses removed."""
    if isinstance(value, int | float | str | None):
        return value
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(sorted(value, key=repr) if isinstance(value, Set) else value))


def choose_methods(
    choices: Sequence[NameWithOptions],
    known: dict[str, Method],
    profile: Profile,
    task: Task,
    predictor: PredictorSpec | None = None,
    is_inferred: bool = False,
    skips_misfits: bool = False,
) -> list[ChosenMethod]:
    """Resolve the methods that the user named, and print a note about those that are left out.

    `predictor` overrides the profile's. On an inferred task, 'all' leaves out methods that need a generator or donors.
    With `skips_misfits`, a named method that can't explain the predictor is left out instead of refused.
    """
    predictor = predictor or profile.predictor
    chosen, left_out = {}, defaultdict(list)
    every = [NameWithOptions(name) for name in sorted(known) if not known[name].blind]
    for asked in choices:
        for choice in every if asked.label == "all" else [asked]:
            if choice.name not in known:
                raise unknown("method", choice.name, known)
            method = replace(known[choice.name], has_labels=bool(task.labels))
            options = method.options(profile.method_options.get(choice.name, {}) | choice.options)
            candidate = chosen_method(choice.label, method, options)
            misfit = _task_misfit(method, task) or _misfit(method, predictor)
            obstacle = misfit or _missing_resource(candidate, profile, task)
            slow = SLOW if is_inferred and method.uses else ""
            for_contexts = FOR_CONTEXTS if task.labels and method.yields_its_name else ""
            reason = misfit or slow or obstacle or method.only_by_name or for_contexts
            if (reason and choice is not asked) or (misfit and (skips_misfits or misfit == NO_MODEL)):
                left_out[reason].append(choice.label)
            elif obstacle:
                raise UserError(f"{choice.label} can't run: {obstacle}")
            elif method.uses in ("other_model", "parent"):
                chosen[choice.label] = _with_other_model(candidate, known, profile, task, predictor, is_inferred)
            else:
                chosen[choice.label] = candidate
    for reason, labels in left_out.items():
        if labels := [label for label in labels if label not in chosen]:
            note(f"Leaving out {', '.join(labels)} on {task.task}. {reason}")
    return list(chosen.values())


def _with_other_model(
    chosen: ChosenMethod,
    known: dict[str, Method],
    profile: Profile,
    task: Task,
    predictor: PredictorSpec,
    is_inferred: bool,
) -> ChosenMethod:
    """Resolve the model that a method explains in the predictor's place, and the method that it does that with."""
    model, options = predictor, chosen.options
    if chosen.method.uses == "other_model":
        model = transfer_model(chosen.label, options["model"], predictor, task, is_inferred)
        options = options | {"model": model.model}
    usable = {name: method for name, method in known.items() if not (method.uses or method.blind)}
    if (name := options["method"]) not in known:
        raise unknown("method", name, usable)
    if name not in usable:
        raise UserError(f"{chosen.label} can't run: {name} needs more than a model. Choose from: {', '.join(usable)}.")
    if misfit := _task_misfit(known[name], task) or _misfit(known[name], model):
        raise UserError(
            f"{chosen.label} can't run {name}: {misfit} Name another method, as in {chosen.method.name}:method=lime."
        )
    other = chosen_method(name, known[name], known[name].options(profile.method_options.get(name, {})))
    chosen = chosen_method(chosen.label, chosen.method, options)
    identity, depends_on = chosen.identity | {"other_method": other.identity}, chosen.depends_on | other.depends_on
    return replace(chosen, identity=identity, depends_on=depends_on, other_model=model, other_method=other)


def _task_misfit(method: Method, task: Task) -> str:
    """Say why the method can't explain this task's decisions, or return "" if it can."""
    if task.decision not in method.decisions:
        return f"It explains only {in_plural(method.decisions)}, and '{task.task}' has {in_plural([task.decision])}."
    if method.uses == "question" and task.labels and not task.fixed_fields:
        return (
            f"It needs a question or an answer to compare the text with, and '{task.task}' has neither. "
            "The blind baseline for such a task is lexicon."
        )
    return ""


def _misfit(method: Method, predictor: PredictorSpec) -> str:
    """Say why the method can't explain this predictor, or return "" if it can."""
    if not has_tokens(predictor):
        return NO_MODEL if "function" not in method.predictors or method.architectures else ""
    if method.takes_any_model:  # this spares resolving the model, which may ask the Hugging Face Hub
        return ""
    source = resolve_source(predictor)
    if source.family not in method.predictors:
        wanted, given = map(_with_article, (" or ".join(method.predictors), source.family))
        return f"It takes {wanted} predictor, and {source.model} is {given} one."
    if method.architectures and source.architecture not in method.architectures:
        return f"{source.model} has the architecture '{source.architecture}', not {', '.join(method.architectures)}."
    return ""


def _with_article(family: str) -> str:
    return f"{'an' if family.startswith('e') else 'a'} {family}"


def _missing_resource(chosen: ChosenMethod, profile: Profile, task: Task) -> str:
    """Say why the method can't get what it uses, or return "" if it can."""
    if chosen.resource == PARENT and not task.twin:
        return f"Only a twin has a parent. Use a task such as {task.task}+twin, or leave it out."
    if chosen.resource == LEXICON and not task.training_split:
        return f"It learns from labelled training rows, and '{task.task}' has none. Give the task a 'training_split'."
    if chosen.generator and chosen.generator not in profile.generators:
        return f"{unknown('generator', chosen.generator, profile.generators)} The profile's 'generators' names them."
    is_tuned = chosen.generator and profile.generators[chosen.generator].training
    if is_tuned and not task.labels:
        return (
            f"The generator '{chosen.generator}' is trained on labelled texts, and '{task.task}' has no labels. "
            "Use a generator without 'training'."
        )
    if (is_tuned or chosen.resource == DONORS) and not task.training_split:
        return f"There are no training texts. Add a 'training_split' to the task '{task.task}'."
    return ""


class MethodSource(NamedTuple):
    digest: str  # of the method's file, and of the files outside installed packages that it imports, at any depth
    libraries: dict[str, str]  # the versions of the installed packages that they import


def read_source(*files: Path) -> MethodSource:
    """Identify the code in `files` and all that they import."""
    texts: dict[Path, str] = {}
    libraries = {}
    waiting = [file.resolve() for file in files]
    while waiting:
        if (path := waiting.pop()) in texts:
            continue
        texts[path] = _recorded_text(path.read_text(encoding="utf-8-sig", errors="replace"))
        for level, names in _imports(texts[path]):
            if level:
                waiting += _files_along(path.parents[min(level, len(path.parents)) - 1], names)
            elif names[:2] == ["cfbench", "methods"]:  # run/cache_keys.py has version numbers for the rest of cfbench
                waiting += _files_along(Path(str(resources.files("cfbench.methods"))).resolve(), names[2:])
            elif names[0] not in (*sys.stdlib_module_names, "cfbench", "__main__"):
                for folder in _folders_holding(names[0]):
                    if _is_installed_in(folder, names[0]):
                        libraries[names[0]] = _version(names[0])
                    else:
                        waiting += _files_along(folder, names)
    return MethodSource(digest(*sorted(texts.values())), libraries)


def _recorded_text(text: str) -> str:
    """Return the text that identifies a source file.

    That is its own text, except for a built-in file that we have edited without changing its scores. There it is the
    earlier text, so that stored results stay valid, both the method's own and those of users' methods that import it.
    A file that a user has edited matches no entry, and counts as different code.
    """
    shipped = digest(text)
    return next(
        (entry.get("recorded_text", text) for entry in _built_in_sources() if entry["shipped"] == shipped), text
    )


@cache
def _built_in_sources() -> list[dict[str, str]]:
    """Read an entry for each built-in method file.

    `shipped` is the digest of the file's text, `recorded_as` is the source digest in its results, and `recorded_text`
    is the earlier text, if there is one.
    """
    return list(json.loads((resources.files("cfbench.methods") / "sources.json").read_bytes()).values())


def _imports(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of leading dots and the dotted name of every import, including those inside functions."""
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):  # the method itself will fail, if it really imports this file
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)


def _folders_holding(name: str) -> list[Path]:
    """Return the folders from which a top-level module or package would be imported."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return [Path(place).resolve().parent for place in places if place and not place.endswith("__init__.py")]


def _is_installed_in(folder: Path, name: str) -> bool:
    """Return whether an installer put this module or package there, as `pip install --target` does in any folder."""
    if folder.name in ("site-packages", "dist-packages"):
        return True
    # Only an installation has a RECORD. A project that is being developed has metadata without one.
    records = (package.read_text("RECORD") or "" for package in importlib.metadata.distributions(path=[str(folder)]))
    return any(line.startswith((f"{name}/", f"{name}.")) for record in records for line in record.splitlines())


def _files_along(folder: Path, names: list[str]) -> list[Path]:
    """Return the files in `folder` that importing this dotted name would run."""
    stems = [folder.joinpath(*names[: depth + 1]) for depth in range(len(names))]
    return [path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()]


@cache
def _version(name: str) -> str:
    """Return the version of the installed library with this import name."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:  # installed under another name, which is slower to find
        return ",".join(map(importlib.metadata.version, importlib.metadata.packages_distributions().get(name, [])))


def outside_methods(given: Sequence[str], taken: Collection[str]) -> list[ChosenMethod]:
    """Make a method of each file of scores, given as FILE or NAME=FILE. None may get a `taken` name."""
    chosen: dict[str, ChosenMethod] = {}
    for text in dict.fromkeys(given):
        name, path = _name_and_path(text, taken)
        if name in chosen:
            raise UserError(f"Two files of scores are called '{name}'. Name one, as in --attributions other={path}")
        file = read_score_file(path)
        method = Method(name, _from_a_file, batched=False, version=1, passes=lambda units: Passes())
        chosen[name] = ChosenMethod(name, method, {}, {"name": name, "file": file.digest}, file=file)
    return list(chosen.values())


def _name_and_path(text: str, taken: Collection[str]) -> tuple[str, Path]:
    """Split NAME=FILE, or derive a method name from the name of FILE."""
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
    raise AssertionError("scores from a file are read, not computed")
