"""Writing results without losing earlier ones."""

import json
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from cfbench.console import warn
from cfbench.errors import UserError
from cfbench.results.files import SAMPLES_SUFFIX, samples_path, summary_path
from cfbench.results.merging import conflict, joined, superseded
from cfbench.results.reading import read_result
from cfbench.results.schema import Record, Result
from cfbench.storage import write_atomically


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
