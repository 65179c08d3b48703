"""Reading very many results quickly: of the records, only where each example flipped."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from cfbench.results.files import read_result, read_stored, require_agreement, summary_files
from cfbench.results.schema import LEVELS, Record, Result

FEWEST_FOR_PROCESSES = 500


class _Control(BaseModel):
    pass


class _Flip(BaseModel):
    flipped_at: int | None = None
    controls: dict[str, _Control] | None = None


class _Row(BaseModel):
    id: str
    fields: dict[str, str] | None = None
    strategies: dict[str, _Flip] = {}


class Skimmed(Result):
    """Its scores are checked against its samples. Its other figures are the summary's, which `validate` checks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary, rows = read_stored(path, _Row)
        require_agreement(path, self.summary, rows)
        rows.sort(key=lambda row: row.id)
        self._ids, self._has_texts = _shared(tuple(row.id for row in rows)), rows[0].fields is not None
        self._levels, self._controls = {}, {}
        for strategy in self.summary.results:
            flips = [row.strategies[strategy] for row in rows]
            self._levels[strategy] = np.array([flip.flipped_at or LEVELS[-1] for flip in flips])
            self._controls[strategy] = set(flips[0].controls or ()).intersection(*(one.controls or () for one in flips))

    @cached_property
    def records(self) -> list[Record]:  # type: ignore[override]
        return read_result(self.path).records

    @property
    def ids(self) -> tuple[str, ...]:
        return self._ids

    @property
    def has_texts(self) -> bool:
        return self._has_texts

    def levels(self, strategy: str) -> np.ndarray:
        return self._levels[strategy]

    def has_control(self, strategy: str, control: str) -> bool:
        return control in self._controls[strategy]


@lru_cache(maxsize=64)
def _shared(ids: tuple[str, ...]) -> tuple[str, ...]:
    return ids


def skim_results(paths: Sequence[Path]) -> list[Skimmed]:
    if len(files := summary_files(paths)) < FEWEST_FOR_PROCESSES:
        return list(map(Skimmed, files))
    with ProcessPoolExecutor(min(8, os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(Skimmed, files, chunksize=100))
