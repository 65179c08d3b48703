"""Writing results without losing earlier ones, and reading them back with their figures recomputed."""

import gzip
import json
import re
import zlib
from collections.abc import Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from cfbench.config.files import validated
from cfbench.console import warn
from cfbench.digests import digest
from cfbench.errors import UserError, brief
from cfbench.results.merging import conflict, joined, superseded
from cfbench.results.metrics import flip_curve, summary_figures
from cfbench.results.schema import FORMAT_VERSION, LEVELS, Record, Result, Search, Setup, Summary, Walk
from cfbench.storage import file_name, write_atomically

SAMPLES_SUFFIX, PACKED_SUFFIX = ".samples.jsonl", ".samples.jsonl.gz"
R = TypeVar("R", bound=BaseModel)


def setup_id(task: str, setup: Setup) -> str:
    """Equal for results that may share a ranking."""
    return digest(task, setup.model_dump() | {"predictor": setup.model})[:8]


def setup_folder(output: Path, task: str, setup: Setup) -> Path:
    model = re.split(r"[/\\]", setup.predictor["name"].rstrip("/\\"))[-1]
    return output / task / f"{file_name(model)}-{setup_id(task, setup)}"


def summary_path(output: Path, summary: Summary) -> Path:
    return setup_folder(output, summary.task, summary.setup) / f"{file_name(summary.method)}.json"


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
    for file in (path, _samples_path(path)):
        if file.exists():
            file.replace(file.with_name(file.name + suffix))
    warn(f"The earlier {path.name} {reason}. It is now {path}{suffix}")


def _samples_path(summary: Path) -> Path:
    """A submitted result's is compressed."""
    plain, packed = summary.with_suffix(SAMPLES_SUFFIX), summary.with_suffix(PACKED_SUFFIX)
    return packed if packed.exists() and not plain.exists() else plain


def read_stored(path: Path, kind: type[R]) -> tuple[Summary, list[R]]:
    """A summary as it was written, and its samples as rows of this kind."""
    samples, rows = _samples_path(path), []
    try:
        content = json.loads(path.read_bytes())
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, newer than this cfbench reads. Upgrade cfbench.")
        summary = validated(Summary, content, str(path))
        with gzip.open(samples) if samples.suffix == ".gz" else samples.open("rb") as file:
            for number, line in enumerate(filter(bytes.strip, file), start=1):
                try:
                    rows.append(kind.model_validate_json(line))
                except ValidationError:  # the slow way words the message
                    rows.append(validated(kind, json.loads(line), f"{samples}, row {number}"))
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise UserError(f"Can't read {path} with its samples file ({brief(error)}). Run that method again.") from error
    return summary, rows


def read_result(path: Path) -> Result:
    return checked_result(path, *read_stored(path, Record))


def checked_result(path: Path, summary: Summary, records: list[Record]) -> Result:
    """With the figures that its records give. A summary that claims another score is refused."""
    for record in records:  # a run stopped between its two files leaves the samples one strategy ahead
        record.strategies = {name: search for name, search in record.strategies.items() if name in summary.results}
    require_agreement(path, summary, records)
    return Result(summary.model_copy(update=summary_figures(records, summary.setup.labels)), records)


def require_agreement(path: Path, summary: Summary, rows: Sequence[Any]) -> None:
    """Each row has an `id`, and `strategies` with their `flipped_at`."""

    def refuse(problem: str) -> NoReturn:
        raise UserError(f"{path} doesn't agree with {_samples_path(path).name}: {problem}. Run that method again.")

    if (distinct := len({row.id for row in rows})) != summary.n or len(rows) != summary.n:
        refuse(f"it counts {summary.n} examples, and the samples have {distinct} in {len(rows)} rows")
    expected = summary.results.keys()
    if summary.strategies.keys() != expected or not all(expected <= row.strategies.keys() for row in rows):
        refuse("they hold different strategies")
    for strategy, claimed in summary.results.items():
        flips = [row.strategies[strategy].flipped_at for row in rows]
        curve, mask_percent = flip_curve(flips), sum(flip or LEVELS[-1] for flip in flips) / len(flips)
        for figure, found, said in (
            ("mask_percent", mask_percent, claimed.mask_percent),
            ("flip_rate", curve[LEVELS[-1]], claimed.flip_rate),
            *(("flip_curve", curve[level], claimed.flip_curve.get(level, -1)) for level in LEVELS),
        ):
            if not abs(found - said) < 1e-6:
                refuse(f"the samples give another {figure} under {strategy} ({found:g}, not {said:g})")


def outline(result: Result) -> Result:
    """Without the texts, scores and steps, which are nearly all of its memory and which a board does without."""
    bare: dict[str, Any] = {"fields": None, "prompt": None, "units": [], "scores": None}

    @cache
    def flips(level: int | None, *controls: tuple[str, int | None]) -> Search:
        return Search(flipped_at=level, controls={name: Walk(flipped_at=own) for name, own in controls})

    records = []
    for record in result.records:
        searches = {
            strategy: flips(search.flipped_at, *((name, walk.flipped_at) for name, walk in search.controls.items()))
            for strategy, search in record.strategies.items()
        }
        records.append(record.model_copy(update=bare | {"strategies": searches}))
    return Result(result.summary, records)


def read_results(paths: Sequence[Path]) -> list[Result]:
    return list(map(read_result, summary_files(paths)))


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
    if _samples_path(path).exists():
        return True
    # A summary that has lost its samples must be reported, not passed over like other JSON files.
    with path.open("rb") as file:
        opening = file.read(512)
    return b'"format_version"' in opening and b'"method"' in opening
