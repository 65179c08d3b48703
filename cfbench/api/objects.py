"""What `evaluate` and `explain` return."""

import math
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from cfbench.analysis.answer import Answer, answer, breakdown
from cfbench.analysis.boards import Board, make_boards
from cfbench.analysis.findings import find_all
from cfbench.analysis.rows import Row
from cfbench.errors import unknown
from cfbench.reports.page import answer_fragment, explanation_fragment
from cfbench.results.files import summary_path
from cfbench.results.saving import save_result
from cfbench.results.schema import Record, Result
from cfbench.text import Fields, Unit

if TYPE_CHECKING:
    import pandas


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
        tables: dict[str, list[Row]] = {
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
        from cfbench.evaluation import write_report

        saved = [save_result(Path(folder), result) for result in self._results.values()]
        page = summary_path(Path(folder), saved[0].summary).with_name("report.html")
        write_report(page)
        return page

    def __repr__(self) -> str:
        return f"<Evaluation of {len(self._results)} methods on {self._board.title}: {self.answer}>"

    def _repr_html_(self) -> str:
        return answer_fragment(self._board)


def _frame(tables: dict[str, list[Row]], name: str) -> "pandas.DataFrame":
    import pandas

    if name not in tables:
        raise unknown("table", name, tables)
    return pandas.DataFrame(tables[name])
