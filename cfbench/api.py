"""The Python interface: `evaluate`, `explain`, and the objects that they return."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from cfbench.attribution import registry
from cfbench.config.settings import BY_COMMAS, Settings, split_names
from cfbench.core.errors import UserError, unknown
from cfbench.core.files import ensure_writable
from cfbench.core.text import Fields, Unit
from cfbench.predictors.user_functions import forget_functions
from cfbench.reports.html import answer_fragment, explanation_fragment
from cfbench.results.answer import Answer, answer, breakdown
from cfbench.results.boards import Board, make_boards
from cfbench.results.files import save_result, summary_path
from cfbench.results.findings import find_all
from cfbench.results.schema import Finding, Record, Result
from cfbench.run.explaining import explained
from cfbench.run.in_memory import data_path, model_settings
from cfbench.run.planning import evaluation_plans, seconds_of

if TYPE_CHECKING:
    import pandas

Methods = str | Callable[..., Any] | Sequence[str | Callable[..., Any]]
# Keywords are the command line's options, some of which are given several times there.
_PLURALS = {"strategy": "strategies", "control": "controls", "cue": "cues", "text_column": "text_columns"}


class Explanation:
    """One method's scores for one text, with each strategy's edits."""

    def __init__(self, method: str, record: Record) -> None:
        self.method, self._record = method, record
        self.fields: Fields = record.fields or {}
        self.target, self.foil, self.margin = record.target, record.foil, record.margin
        self.units = [
            Unit(one.field, one.start, one.end, self.fields[one.field][one.start : one.end]) for one in record.units
        ]
        self.scores: list[float] | None = record.scores
        self.error: str | None = record.error
        self.flipped_at: dict[str, int | None] = {name: own.flipped_at for name, own in record.strategies.items()}

    def to_dataframe(self, table: str = "units") -> "pandas.DataFrame":
        """`units` with their scores, or `edits`."""
        scores = self.scores or [math.nan] * len(self.units)
        tables: dict[str, list[Finding]] = {
            "units": [
                {"field": unit.field, "start": unit.start, "end": unit.end, "text": unit.text, "score": score}
                for unit, score in zip(self.units, scores, strict=True)
            ],
            "edits": [
                (step.fields or {})
                | {"strategy": name, "percent": step.percent, "margin": step.margin, "flipped": step.flipped}
                for name, search in self._record.strategies.items()
                for step in search.steps
            ],
        }
        return _frame(tables, table)

    def __repr__(self) -> str:
        top = sorted(zip(self.scores or [], self.units, strict=False), key=lambda pair: -pair[0])[:5]
        found = f"highest {[unit.text for _, unit in top]}" if self.scores else f"failed with {self.error!r}"
        return f"<Explanation by {self.method}: {self.target!r} rather than {self.foil!r}, {found}>"

    def _repr_html_(self) -> str:
        return explanation_fragment(self.method, self._record)


class Evaluation:
    """Methods ranked on one task and predictor."""

    def __init__(self, results: list[Result]) -> None:
        self._results = {result.summary.method: result for result in results}

    @cached_property
    def _board(self) -> Board:
        return make_boards(list(self._results.values()))[0]

    @cached_property
    def answer(self) -> Answer:
        return answer(self._board)

    def explanations(self, method: str) -> list[Explanation]:
        """In the sample's order."""
        if method not in self._results:
            raise unknown("method", method, self._results)
        return [Explanation(method, record) for record in self._results[method].records]

    def to_dataframe(self, table: str = "rankings") -> "pandas.DataFrame":
        """`rankings`, `examples`, `breakdown`, or another table of `cfbench report`."""
        examples = [
            {"method": method, "strategy": name, "flipped_at": search.flipped_at}
            | record.model_dump(include={"id", "gold", "target", "foil"})
            | (record.fields or {})
            for method, result in self._results.items()
            for record in result.records
            for name, search in record.strategies.items()
        ]
        return _frame(
            find_all([self._board]) | {"examples": examples, "breakdown": list(breakdown(self._board))}, table
        )

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the result files as `cfbench evaluate --output` does. Returns the path of their report.html.

        The report also shows the methods that the folder already has for this set-up.
        """
        from cfbench.reports.html import write_report_page

        saved = [save_result(Path(folder), result) for result in self._results.values()]
        page = summary_path(Path(folder), saved[0].summary).with_name("report.html")
        write_report_page(page)
        return page

    def __repr__(self) -> str:
        return f"<Evaluation of {len(self._results)} methods on {self._board.title}: {self.answer}>"

    def _repr_html_(self) -> str:
        return answer_fragment(self._board)


def _frame(tables: dict[str, list[Finding]], name: str) -> "pandas.DataFrame":
    import pandas

    if name not in tables:
        raise unknown("table", name, tables)
    return pandas.DataFrame(tables[name])


_PLURALS |= {"include_path": "include_paths", "method": "methods"}
_INTERNAL = {"functions", "skips_misfits", "model_name", "is_own", "labels_in_order"}


def evaluate(
    task: str | os.PathLike[str] | None = None,
    *,
    data: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    method: Methods = (),
    limit: int | None = None,
    budget: str | None = None,
    output: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Evaluation:
    """Rank methods on a `task`, or on your own `data` and `model`.

    `data` is a file, a DataFrame, a data set, a dict of columns, or a list of texts, pairs or dicts. `model` is a hub
    id, a folder, a transformers model with its `tokenizer`, or a function from texts to probabilities. Most other
    options of `cfbench evaluate` are keywords. Files are written only where `output` names a folder.
    """
    deadline = time.monotonic() + seconds_of(str(budget)) if budget else None
    options = {"fitness": True, "limit": limit} | options
    with _settings(data, model, tokenizer, method, options) as settings:
        plans = evaluation_plans([os.fspath(task or "")], settings, has_budget=bool(budget))
        if len(plans) > 1:
            raise UserError("cfbench.evaluate takes one task and one profile. Call it for each.")
        if output:
            ensure_writable(Path(output), "Give another folder as output.")

        from cfbench.run.evaluation import evaluate_plans

        results = [one for own in evaluate_plans(plans, None, deadline=deadline) for one in own]
    found = Evaluation(results)
    if output:
        found.save(output)
    return found


def explain(
    text: str | Sequence[str],
    *,
    task: str | os.PathLike[str] | None = None,
    data: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    method: str | Callable[..., Any] | None = None,
    **options: Any,
) -> Explanation:
    """One method's scores for a text or a pair, with the edits that test them. The keywords are `evaluate`'s."""
    texts = [text] if isinstance(text, str) else list(text) if isinstance(text, Sequence) else []
    if not texts or not all(isinstance(one, str) for one in texts):
        raise UserError("cfbench.explain takes a text first, or a pair of texts.")
    with _settings(data, model, tokenizer, method or (), options) as settings:
        if len(split_names(one for one in settings.methods if "=" not in one)) > 1 or "all" in settings.methods:
            raise UserError("cfbench.explain takes one method. Call it for each.")
        return Explanation(*explained(os.fspath(task or ""), texts, settings)[0])


@contextmanager
def _settings(data: Any, model: Any, tokenizer: Any, method: Methods, options: dict[str, Any]) -> Iterator[Settings]:
    forget_functions()
    known = {field.name: field for field in fields(Settings) if field.name not in _INTERNAL}
    values: dict[str, Any] = {"profile": ""}
    for key, value in ({"method": method} | options).items():
        if (name := _PLURALS.get(key, key)) not in known:
            raise unknown("option", key, [*known.keys() - _PLURALS.values(), *_PLURALS])
        if value is not None and not (key == "batch_size" and value == "auto"):
            values[name] = _as_list(name, value) if known[name].default == () else _as_text(value)
    functions = {one: _as_method(one) for one in values["methods"] if callable(one)}
    values["methods"] = [functions[one].name if callable(one) else one for one in values["methods"]]
    values["functions"] = list(functions.values())
    with _gradients_allowed(), data_path(data) as path, model_settings(model, tokenizer) as own:
        try:
            settings = TypeAdapter(Settings).validate_python(own | values | {"data": path})
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(f"The option '{problem['loc'][0]}': {problem['msg']}.") from error
        yield settings


@contextmanager
def _gradients_allowed() -> Iterator[None]:
    """Suspends the caller's torch.inference_mode or torch.no_grad, which would break gradient methods and training."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _as_list(name: str, value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [f"{key}={'' if own is None else own}" for key, own in value.items()]
    if isinstance(value, str) and name in BY_COMMAS:
        return split_names([value])
    entries = [value] if isinstance(value, str | int | os.PathLike) or callable(value) else value
    return [one if callable(one) else str(one) for one in entries]


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_method(function: Callable[..., Any]) -> registry.Method:
    """A plain function of an item goes by its own name."""
    if found := registry.method_of(function):
        return found
    if not registry.is_name(name := getattr(function, "__name__", None)):
        raise UserError('A method needs a name. Define it with def, or give it @cfbench.method("my-method").')
    return registry.Method(str(name), function, batched=False, version=1)
