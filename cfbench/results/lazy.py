"""Results cut down to where each example flipped, so that very many are quick to read and small to hold."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cfbench.results.files import checked_levels, read_result, read_stored, summary_files
from cfbench.results.schema import Record, Result, Search, Trajectory

FEWEST_FOR_PROCESSES = 500


# msgspec passes over the steps without building them, several times as fast as pydantic.
class _Control(msgspec.Struct, gc=False):
    pass


class _Flip(msgspec.Struct, gc=False):
    flipped_at: int | None = None
    controls: dict[str, _Control] = {}


class _Row(msgspec.Struct, gc=False):
    id: str
    fields: dict[str, str] | None = None
    strategies: dict[str, _Flip] = {}


_parse_row = msgspec.json.Decoder(_Row).decode


class LazyResult(Result):
    """Its scores are checked against its samples. Its other figures are the summary's, which `validate` checks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary, rows = read_stored(path, _parse_row)
        rows.sort(key=lambda row: row.id)
        self._levels = checked_levels(path, self.summary, rows)
        self._ids, self._has_texts = _shared(tuple(row.id for row in rows)), rows[0].fields is not None
        self._controls = {
            strategy: {
                name
                for name in rows[0].strategies[strategy].controls
                if all(name in row.strategies[strategy].controls for row in rows)
            }
            for strategy in self._levels
        }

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


def read_lazily(paths: Sequence[Path]) -> list[LazyResult]:
    if len(files := summary_files(paths)) < FEWEST_FOR_PROCESSES:
        return list(map(LazyResult, files))
    with ProcessPoolExecutor(min(8, os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(LazyResult, files, chunksize=100))


def outline(result: Result) -> Result:
    """Without the texts, scores and steps, which are nearly all of its memory and which a board does without."""
    bare: dict[str, Any] = {"fields": None, "prompt": None, "units": [], "scores": None}

    @cache
    def flips(level: int | None, *controls: tuple[str, int | None]) -> Search:
        return Search(flipped_at=level, controls={name: Trajectory(flipped_at=own) for name, own in controls})

    records = []
    for record in result.records:
        searches = {
            strategy: flips(search.flipped_at, *((name, walk.flipped_at) for name, walk in search.controls.items()))
            for strategy, search in record.strategies.items()
        }
        records.append(record.model_copy(update=bare | {"strategies": searches}))
    return Result(result.summary, records)
