"""Result files: where they lie, reading them, and writing them without losing earlier results."""

import io
import json
import re
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, TypeVar, cast

import numpy as np
from filelock import FileLock
from isal import igzip, isal_zlib

from cfbench.config.files import validated
from cfbench.core.console import warn
from cfbench.core.digests import digest
from cfbench.core.errors import UserError, brief
from cfbench.core.files import file_name, write_atomically
from cfbench.core.selection import LEVELS, rank_units, select
from cfbench.results.metrics import flip_curve, summary_figures
from cfbench.results.schema import FORMAT_VERSION, Record, Result, Search, Setup, Step, Summary, counted_levels

SAMPLES_SUFFIX, PACKED_SUFFIX = ".samples.jsonl", ".samples.jsonl.gz"
R = TypeVar("R")
_Undecodable: type[Exception] = cast(Any, isal_zlib.error)  # its stubs take the class for an instance


def setup_id(task: str, setup: Setup) -> str:
    """Equal for results that may share a ranking."""
    return digest(task, setup.model_dump() | {"predictor": setup.model})[:8]


def setup_folder(output: Path, task: str, setup: Setup) -> Path:
    model = re.split(r"[/\\]", setup.predictor["name"].rstrip("/\\"))[-1]
    return output / task / f"{file_name(model)}-{setup_id(task, setup)}"


def summary_path(output: Path, summary: Summary) -> Path:
    return setup_folder(output, summary.task, summary.setup) / f"{file_name(summary.method)}.json"


def samples_path(summary: Path) -> Path:
    """A submitted result's is compressed."""
    plain, packed = summary.with_suffix(SAMPLES_SUFFIX), summary.with_suffix(PACKED_SUFFIX)
    return packed if packed.exists() and not plain.exists() else plain


def summary_files(paths: Sequence[Path]) -> list[Path]:
    """Each path is a summary file, or a folder with results at any depth."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} doesn't exist. Give the folder that 'cfbench evaluate --output' wrote.")
        if not (found := summaries_in(path) if path.is_dir() else [path]):
            raise UserError(f"There are no results in {path}. Make some with 'cfbench evaluate --output {path}'.")
        files += found
    return list({file.resolve(): file for file in files}.values())


def summaries_in(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.rglob("*.json")) if _is_summary(file)]


def _is_summary(path: Path) -> bool:
    if samples_path(path).exists():
        return True
    # A summary that has lost its samples must be reported, not passed over like other JSON files.
    with path.open("rb") as file:
        opening = file.read(512)
    return b'"format_version"' in opening and b'"method"' in opening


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


def save_result(output: Path, result: Result) -> Result:
    """Write the result, with what else an earlier run of this method and set-up measured, and return it."""
    path = summary_path(output, result.summary)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        if path.exists():
            result = _with_earlier(result, path)
        # The summary goes last: it is what readers look for.
        write_atomically(path.with_suffix(SAMPLES_SUFFIX), (f"{record_json(record)}\n" for record in result.records))
        write_atomically(path, f"{result.summary.model_dump_json(indent=2)}\n")
    return result


def record_json(record: Record, is_brief: bool = False) -> str:
    """In ASCII, so that no reader takes a text's own line separators for the end of the row.

    A brief one leaves out the texts that it lacks.
    """
    row = record.model_dump(mode="json")
    return json.dumps(_without_empty_texts(row) if is_brief else row)


def _without_empty_texts(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: own for key, own in value.items() if own is not None or key not in ("fields", "prompt")}
        return {key: _without_empty_texts(own) for key, own in kept.items()}
    return list(map(_without_empty_texts, value)) if isinstance(value, list) else value


def _with_earlier(result: Result, path: Path) -> Result:
    try:
        reason = conflict(result, earlier := read_result(path))
    except UserError as error:
        reason = f"could not be read ({error})"
    if reason:
        set_aside(path, reason)
        return result
    if editors := superseded(result, earlier):
        set_aside(path, f"was scored by another {editors[0]} editor")
    return joined(result, earlier)


def set_aside(path: Path, reason: str) -> None:
    """Rename a result file, with its samples if it has any, and say so."""
    suffix = next(f".replaced-{n}" for n in count(1) if not path.with_name(f"{path.name}.replaced-{n}").exists())
    for file in (path, samples_path(path)):
        if file.exists():
            file.replace(file.with_name(file.name + suffix))
    warn(f"The earlier {path.name} {reason}. It is now {path}{suffix}")


def conflict(result: Result, earlier: Result) -> str:
    """Why the two can't be joined, if they can't."""
    if earlier.summary.method_identity != result.summary.method_identity:
        return "came from other code or options"
    by_id = {record.id: record for record in earlier.records}
    seed = result.summary.setup.seed
    return "" if all(_same_answer(one, by_id.get(one.id), seed) for one in result.records) else "has other scores"


def superseded(result: Result, earlier: Result) -> list[str]:
    """The strategies whose name now stands for another editor."""
    old = earlier.summary.strategies
    return [name for name, identity in result.summary.strategies.items() if old.get(name, identity) != identity]


def joined(result: Result, earlier: Result) -> Result:
    summary, by_id = result.summary, {record.id: record for record in earlier.records}
    same = [name for name, identity in summary.strategies.items() if earlier.summary.strategies.get(name) == identity]
    records = []
    for record in result.records:
        old = by_id[record.id]
        fuller = {name: _fuller(record.strategies[name], old.strategies[name]) for name in same}
        nll = old.nll if record.nll is None else record.nll
        records.append(
            record.model_copy(update={"strategies": old.strategies | record.strategies | fuller, "nll": nll})
        )
    changes = summary_figures(records, summary.setup.labels)
    changes["strategies"] = earlier.summary.strategies | summary.strategies
    return Result(summary.model_copy(update=changes), records)


def _same_answer(record: Record, earlier: Record | None, seed: int) -> bool:
    """Up to such rounding as selects the same units. A method can change through data that it reads."""
    if earlier is None or (earlier.target, earlier.foil) != (record.target, record.foil):
        return False
    new, old = np.array(record.scores or []), np.array(earlier.scores or [])
    if new.shape != old.shape or not np.allclose(new, old, rtol=0, atol=1e-3 * np.abs(new).max(initial=0)):
        return False
    ours, theirs = (rank_units(scores, seed, record.id) for scores in (new, old))
    return all(select(ours, level) == select(theirs, level) for level in LEVELS)


def _fuller(new: Search, old: Search) -> Search:
    """A plain run keeps the levels, likelihoods and controls of an earlier one."""
    steps = max(new.steps, old.steps, key=_extent)
    flipped_at = new.flipped_at if steps is new.steps else old.flipped_at
    return Search(
        flipped_at=flipped_at, steps=steps, controls=old.controls | new.controls, bounds=new.bounds or old.bounds
    )


def _extent(steps: list[Step]) -> tuple[int, bool]:
    return len(steps), any(step.nll is not None for step in steps)
