"""Finding a split's rows: in the task's own folder, in the data folder, or on the hub."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonlines

from cfbench.config.task import Task
from cfbench.console import note
from cfbench.errors import UserError, brief

Row = dict[str, Any]


def read_rows(task: Task, split: str, data_dir: Path | None = None) -> Iterator[Row]:
    source = Path(task.dataset_path)
    layout = Path(task.dataset_name or "", f"{split}.jsonl")
    if source.is_absolute():
        if not (path := _plain_or_gzipped(source / layout)):
            raise UserError(f"The task '{task.task}' needs {source / layout}[.gz], which doesn't exist.")
        return _read_json_lines(path)
    layout = source.name / layout
    if folder := data_dir or os.environ.get("CFBENCH_DATA_DIR"):
        folder = Path(folder).expanduser()
        if not folder.is_dir():
            raise UserError(f"The data folder {folder} doesn't exist. Correct CFBENCH_DATA_DIR or --data-dir.")
        if path := _plain_or_gzipped(folder / layout):
            return _read_json_lines(path)
        note(f"{folder / layout}[.gz] doesn't exist; asking the hub for {task.dataset_path}.")
    return _read_hub(task, split, layout)


def _plain_or_gzipped(path: Path) -> Path | None:
    return next((file for file in (path, path.with_name(f"{path.name}.gz")) if file.is_file()), None)


def _read_json_lines(path: Path) -> Iterator[Row]:
    # Not through `datasets`: it guesses column types, and would turn a text such as "2020-01-01" into a date.
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as raw:
            encoding = "utf-16" if raw.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            raw.seek(0)
            yield from jsonlines.Reader(io.TextIOWrapper(raw, encoding)).iter(type=dict, skip_empty=True)
    except jsonlines.InvalidLineError as error:
        raise UserError(f"{path}, line {error.lineno}: not a JSON object. Put one {{...}} on each line.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Can't read {path} ({brief(error)}). Copy the file again.") from error


def _read_hub(task: Task, split: str, layout: Path) -> Iterator[Row]:
    import datasets

    try:
        rows = datasets.load_dataset(task.dataset_path, task.dataset_name, split=split)
    except Exception as error:  # the HTTP client's, the hub's and datasets' errors share no base class
        raise UserError(
            f"Can't get the '{split}' split of {task.dataset_path} from the hub ({brief(error)}). "
            f"To work without the hub, set CFBENCH_DATA_DIR to a folder that holds {layout}[.gz]."
        ) from error
    return iter(rows)
