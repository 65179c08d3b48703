"""Finding a split's rows: next to the task file, in the data folder, at a URL or on the Hugging Face hub."""

import os
import re
import shutil
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

from cfbench.config.task import TableOptions, Task
from cfbench.core.console import note
from cfbench.core.digests import digest
from cfbench.core.errors import UserError, brief, is_full_disk
from cfbench.core.files import OTHER_CACHE, cache_dir, ensure_writable, file_name, written_atomically
from cfbench.data.tables import SUFFIXES, read_table, tables_in
from cfbench.data.text_files import DataRow, read_json_lines

TIMEOUT_SECONDS = 60
_WEB_PAGE = (b"<!doctype html", b"<html")


def read_rows(task: Task, split: str, data_dir: Path | None = None) -> Iterator[tuple[str, str, DataRow]]:
    """Yields (file or split, place in it, row). A table yields all its rows, and the caller splits them."""
    if table := task.table:
        paths, columns = _table_files(task, table, data_dir), _needed_columns(task, table)
        return (
            (name, *placed_row)
            for path in paths
            for name in [str(path)]
            for placed_row in read_table(path, columns, table)
        )
    rows = enumerate(_read_split(task, split, data_dir), start=1)
    return ((f"split '{split}'", f"row {number}", row) for number, row in rows)


def split_files(task: Task, split: str, data_dir: Path | None = None) -> list[Path]:
    """Returns the files that hold the split, without reading any row. A split held in memory has none."""
    if task.table:
        return _table_files(task, task.table, data_dir)
    if path := _local_file(task, split, data_dir):
        return [path]
    return [Path(file["filename"]) for file in _hub_split(task, split).cache_files]


def _read_split(task: Task, split: str, data_dir: Path | None) -> Iterator[DataRow]:
    if path := _local_file(task, split, data_dir):
        return (row for _, row in read_json_lines(path))
    if folder := _data_folder(data_dir):
        note(f"{folder / _layout(task, split)}[.gz] doesn't exist; asking the hub for {task.dataset_path}.")
    return iter(_hub_split(task, split))


def _layout(task: Task, split: str) -> Path:
    """Returns the split's path relative to a data folder."""
    return Path(Path(task.dataset_path).name, task.dataset_name or "", f"{split}.jsonl")


def _local_file(task: Task, split: str, data_dir: Path | None) -> Path | None:
    if (source := Path(task.dataset_path)).is_absolute():
        if source.is_file():
            raise UserError(f"The task '{task.task}' reads the single file {source}. Add 'table: {{test_share: 1}}'.")
        wanted = source.parent / _layout(task, split)
        if not (path := _plain_or_gzipped(wanted)):
            raise UserError(f"The task '{task.task}' needs {wanted}[.gz], which doesn't exist.")
        return path
    folder = _data_folder(data_dir)
    return _plain_or_gzipped(folder / _layout(task, split)) if folder else None


def _data_folder(data_dir: Path | None) -> Path | None:
    if not (name := data_dir or os.environ.get("CFBENCH_DATA_DIR")):
        return None
    if not (folder := Path(name).expanduser()).is_dir():
        raise UserError(f"The data folder {folder} doesn't exist. Correct CFBENCH_DATA_DIR or --data-dir.")
    return folder


def _plain_or_gzipped(path: Path) -> Path | None:
    return next((file for file in (path, path.with_name(f"{path.name}.gz")) if file.is_file()), None)


def _needed_columns(task: Task, table: TableOptions) -> list[str]:
    return [*task.needed_columns, *filter(None, [table.split_by])]


def local_tables(task: Task, data_dir: Path | None) -> list[Path]:
    """Returns the files that the user has brought for a task that reads a table."""
    return tables_in(location) if (location := _table_location(task, data_dir)) else []


def _table_location(task: Task, data_dir: Path | None) -> Path | None:
    source, folder = Path(task.dataset_path), _data_folder(data_dir)
    return source if source.is_absolute() else folder and folder / source.name


def _table_files(task: Task, table: TableOptions, data_dir: Path | None) -> list[Path]:
    if paths := local_tables(task, data_dir):
        return paths
    source, location = Path(task.dataset_path), _table_location(task, data_dir)
    where = f"at {location}" if source.is_absolute() else f"in the folder DIR/{source.name}/ and give --data-dir DIR"
    if table.url:
        return [downloaded(table.url, f"Or get the file another way, and put it {where}.")]
    missing = f", and there is none at {location}" if location else ""
    sentences = [
        f"The task '{task.task}' needs a file that you bring{missing}.",
        table.origin,
        f"Save it as one of {', '.join(SUFFIXES)}, with the columns {', '.join(_needed_columns(task, table))}.",
        f"Put it {where}.",
    ]
    raise UserError(" ".join(filter(None, sentences)))


def _hub_split(task: Task, split: str) -> Any:
    try:
        return _load_one_split(task.dataset_path, task.dataset_name, split)
    except Exception as error:  # the HTTP client's, the hub's and datasets' errors share no base class
        raise UserError(
            f"Can't get the '{split}' split of {task.dataset_path} from the hub ({brief(error)}). "
            f"To work without the hub, set CFBENCH_DATA_DIR to a folder that holds {_layout(task, split)}[.gz]."
        ) from error


def _load_one_split(path: str, name: str | None, split: str) -> Any:
    """Works like `load_dataset(path, name, split=split)`, but downloads and prepares only that split."""
    import datasets

    # Use a separate cache folder. Otherwise other programs would take this one split for the whole data set.
    cache = Path(datasets.config.HF_DATASETS_CACHE, "cfbench", file_name(split))
    try:
        builder = datasets.load_dataset_builder(path, name, cache_dir=str(cache))
    except ConnectionError:
        # The hub is out of reach, but the library's usual cache may hold the whole data set.
        return datasets.load_dataset(path, name, split=split)
    if files := builder.config.data_files:  # None when the builder reads from the cache
        named = set(re.findall(r"\w+(?:\.\w+)*", split))  # a split may be an expression, as in train[:10%]+test
        if not (wanted := {key: paths for key, paths in files.items() if split == "all" or str(key) in named}):
            raise ValueError(f"its splits are {', '.join(map(str, files))}")
        builder.config.data_files = datasets.data_files.DataFilesDict(wanted)
    builder.download_and_prepare(verification_mode="no_checks")  # the usual check is that no split is missing
    return builder.as_dataset(split=split)


def downloaded(url: str, alternative: str) -> Path:
    """Returns the cached copy of a URL, downloading it on first use. `alternative` ends the message on failure."""
    path = cache_dir() / "data" / f"{digest(url, length=8)}-{file_name(Path(urlsplit(url).path).name)}"
    if path.is_file():
        return path
    ensure_writable(path.parent, OTHER_CACHE)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.is_file():
            note(f"Downloading {url} to {path}")
            try:
                _fetch(url, path)
            except (OSError, HTTPException, ValueError) as error:
                if is_full_disk(error):
                    raise
                raise UserError(f"Can't download {url} ({brief(error)}). Try again. {alternative}") from error
    return path


def _fetch(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, written_atomically(path) as file:
        # The stored file is read on every later run, so a login page or an error page must not be stored.
        if not (start := response.read(256)):
            raise ValueError("the server sent nothing")
        if response.headers.get_content_type() == "text/html" or start.lstrip().lower().startswith(_WEB_PAGE):
            raise ValueError("the server sent a web page")
        file.write(start)
        shutil.copyfileobj(response, file)
        if response.length:  # bytes that the server announced but did not send
            raise ValueError("the connection broke off")
