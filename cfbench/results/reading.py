"""Reading results back, with their figures recomputed."""

import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, TypeVar, cast

import numpy as np
from isal import igzip, isal_zlib

from cfbench.config.files import validated
from cfbench.errors import UserError, brief
from cfbench.results.files import samples_path, summary_files
from cfbench.results.metrics import flip_curve, summary_figures
from cfbench.results.schema import FORMAT_VERSION, LEVELS, Record, Result, Summary, counted_levels

R = TypeVar("R")
_Undecodable: type[Exception] = cast(Any, isal_zlib.error)  # its stubs take the class for an instance


def read_results(paths: Sequence[Path]) -> list[Result]:
    return list(map(read_result, summary_files(paths)))


def read_result(path: Path) -> Result:
    return checked_result(path, *read_stored(path, Record.model_validate_json))


def read_stored(path: Path, parse: Callable[[bytes], R]) -> tuple[Summary, list[R | Record]]:
    """A summary as it was written, and its samples as `parse` reads a row. One that it refuses is read as a record."""
    samples, rows = samples_path(path), list[R | Record]()
    try:
        content = json.loads(path.read_bytes())
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, newer than this cfbench reads. Upgrade cfbench.")
        summary = validated(Summary, content, str(path))
        with _opened(samples) as file:
            for number, line in enumerate(filter(bytes.strip, file), start=1):
                try:
                    rows.append(parse(line))
                except ValueError:  # the slow way words the message
                    rows.append(validated(Record, json.loads(line), f"{samples}, row {number}"))
    except (OSError, ValueError, EOFError, _Undecodable) as error:
        raise UserError(f"Can't read {path} with its samples file ({brief(error)}). Run that method again.") from error
    return summary, rows


def _opened(samples: Path) -> BinaryIO:
    """ISA-L unpacks in a third of zlib's time, and all at once is faster than by lines."""
    return io.BytesIO(igzip.decompress(samples.read_bytes())) if samples.suffix == ".gz" else samples.open("rb")


def checked_result(path: Path, summary: Summary, records: list[Record]) -> Result:
    """With the figures that its records give. A summary that claims another score is refused."""
    for record in records:  # a run stopped between its two files leaves the samples one strategy ahead
        record.strategies = {name: search for name, search in record.strategies.items() if name in summary.results}
    checked_levels(path, summary, records)
    return Result(summary.model_copy(update=summary_figures(records, summary.setup.labels)), records)


def checked_levels(path: Path, summary: Summary, rows: Sequence[Any]) -> dict[str, np.ndarray]:
    """By strategy, if they give the summary's scores. A row has an `id`, and `strategies` with their `flipped_at`."""

    def refuse(problem: str) -> NoReturn:
        raise UserError(f"{path} doesn't agree with {samples_path(path).name}: {problem}. Run that method again.")

    if (distinct := len({row.id for row in rows})) != summary.n or len(rows) != summary.n:
        refuse(f"it counts {summary.n} examples, and the samples have {distinct} in {len(rows)} rows")
    expected = summary.results.keys()
    if summary.strategies.keys() != expected or not all(expected <= row.strategies.keys() for row in rows):
        refuse("they hold different strategies")
    levels = {}
    for strategy, claimed in summary.results.items():
        flips = [row.strategies[strategy].flipped_at for row in rows]
        curve, levels[strategy] = flip_curve(flips), counted_levels(flips)
        for figure, found, said in (
            ("mask_percent", levels[strategy].mean(), claimed.mask_percent),
            ("flip_rate", curve[LEVELS[-1]], claimed.flip_rate),
            *(("flip_curve", curve[level], claimed.flip_curve.get(level, -1)) for level in LEVELS),
        ):
            if not abs(found - said) < 1e-6:
                refuse(f"the samples give another {figure} under {strategy} ({found:g}, not {said:g})")
    return levels
