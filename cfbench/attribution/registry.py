"""The method registry: the `@method` decorator, and finding and listing methods."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeVar, get_type_hints

from pydantic import TypeAdapter, ValidationError

from cfbench.core.console import warn
from cfbench.core.errors import UserError, brief, unknown
from cfbench.core.files import import_file
from cfbench.models.architectures import ENCODERS, KNOWN

F = TypeVar("F", bound=Callable[..., Any])
Resource = Literal["donors", "generator"]
PREDICTORS = ("causal", "classifier", "function")
MODELS = PREDICTORS[:2]  # a plain function has no embeddings, gradients or tokens
_ATTRIBUTE = "cfbench_method"
ENTRY_POINTS = "cfbench.methods"
_GROUPS = {PREDICTORS: "any", MODELS: "models", KNOWN: "known architectures", ENCODERS: "known encoders"}


class Passes(NamedTuple):
    """What a method asks of the predictor for one example. It serves estimates alone."""

    scores: int = 0  # variants of the text
    alike: float = 0.0  # the share of the text with which a variant begins like another one
    gradients: int = 0
    objectives: int = 1  # of each gradient
    is_shared: bool = False  # its gradient is that of `shared_margin_gradients`
    fills: int = 0  # passes of its generator


@dataclass(frozen=True)
class Method:
    name: str
    function: Callable[..., Any]
    batched: bool
    version: int
    passes: Callable[..., Passes] | None = None
    marked_in: Path | None = None  # not `file` where the function came from a factory or another decorator
    uses: Resource | None = None
    perturbs: Callable[..., Any] | None = None
    only_by_name: str = ""
    citation: str = ""
    notice: str = ""
    predictors: tuple[str, ...] = PREDICTORS
    architectures: tuple[str, ...] = ()  # transformers' model types; none means any
    in_memory: bool = False  # handed over in Python, where it may depend on any variable

    @property
    def is_choosy(self) -> bool:
        """Whether there is a model that it can't explain."""
        return bool(self.architectures) or not set(MODELS) <= set(self.predictors)

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    @property
    def file(self) -> Path:
        return Path(inspect.getfile(inspect.unwrap(self.function)))

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """Its options: every named parameter after the item."""
        options = list(inspect.signature(self.function).parameters.values())[1:]
        return {one.name: one for one in options if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every option's value: the given ones converted to their parameters' types, and the defaults."""
        parameters = self.parameters
        values = {name: parameter.default for name, parameter in parameters.items()}
        for key, value in given.items():
            if key not in parameters:
                raise unknown(f"{self.name} option", key, parameters)
            try:
                values[key] = TypeAdapter(self._type_of(parameters[key])).validate_python(value)
            except ValidationError as error:
                raise UserError(f"{self.name}:{key}={value}: {error.errors()[0]['msg']}.") from error
        for key, value in values.items():
            if value is inspect.Parameter.empty:
                raise UserError(f"{self.name} needs the option '{key}'. Write it as {self.name}:{key}=VALUE.")
        return values

    def _type_of(self, parameter: inspect.Parameter) -> Any:
        if parameter.annotation is parameter.empty:
            return type(parameter.default) if isinstance(parameter.default, int | float) else Any
        # This hint alone: the function's others may name what is imported only for type checkers.
        holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
        return get_type_hints(holder, inspect.unwrap(self.function).__globals__, include_extras=True)["hint"]


def method(
    name: str,
    *,
    batched: bool = False,
    version: int = 1,
    passes: Callable[..., Passes] | None = None,
    uses: Resource | None = None,
    perturbs: Callable[..., Any] | None = None,
    only_by_name: str = "",
    citation: str = "",
    notice: str = "",
    predictors: Sequence[str] = PREDICTORS,
    architectures: Sequence[str] = (),
) -> Callable[[F], F]:
    """Make a function an attribution method. It takes an `Item` and returns a score for each of its units.

    A `batched` one takes a list of items and returns a list. Further parameters become the method's options.
    `passes(units, **options)` lets estimates count the method's time. `uses` gives it `item.donors`, or as
    `item.generator` the one that its option `generator` names. `perturbs(items)` gives `cfbench detect` one of the
    method's perturbed rows for each item. `only_by_name` says why `--method all` leaves it out. `predictors` and
    `architectures` say what it can explain. Its `citation`, and a `notice` about its terms, go wherever it is listed.
    """
    if not is_name(name):
        raise UserError('A method needs a name of letters, digits and hyphens, as in @method("my-method").')
    if uses not in (None, "donors", "generator"):
        raise UserError(f'The method {name} says uses={uses!r}. Write uses="donors" or uses="generator".')
    kinds, types = ((names,) if isinstance(names, str) else tuple(names) for names in (predictors, architectures))
    for kind in set(kinds) - set(PREDICTORS):
        raise unknown("kind of predictor", kind, PREDICTORS)
    caller = Path(sys._getframe(1).f_code.co_filename)

    def mark(function: F) -> F:
        marked_in = caller if caller.is_file() else None
        declared = (only_by_name, str(citation), str(notice), kinds, types)
        described = Method(name, function, batched, version, passes, marked_in, uses, perturbs, *declared)
        if uses == "generator" and "generator" not in described.parameters:
            raise UserError(f'The method {name} uses a generator. Give it the parameter generator: str = "mlm".')
        setattr(function, _ATTRIBUTE, described)
        return function

    return mark


def is_name(name: object) -> bool:
    return isinstance(name, str) and name != "all" and bool(re.fullmatch(r"\w[\w.-]*", name))


def method_of(value: Any) -> Method | None:
    found = getattr(value, "__dict__", {}).get(_ATTRIBUTE)
    return found if isinstance(found, Method) else None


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


def method_listing(methods: Mapping[str, Method]) -> list[list[str]]:
    """A header, then a row for each."""
    rows = [
        [name, f"{method.summary} {method.notice}".strip(), method.citation, _options(method), _predictors(method)]
        for name, method in sorted(methods.items())
    ]
    return [["method", "description", "citation", "options", "predictors"], *rows]


def _options(method: Method) -> str:
    shown = (
        one.name if one.default is one.empty or one.default is None else f"{one.name}={one.default}"
        for one in method.parameters.values()
    )
    return ", ".join(shown)


def _predictors(method: Method) -> str:
    names = method.architectures or method.predictors
    return _GROUPS.get(names) or ", ".join(names)
