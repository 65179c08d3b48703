"""Finding a split's rows: in the task's own folder, in the data folder, or on the hub."""

import os
from collections.abc import Iterator
from pathlib import Path

from cfbench.config.task import Table, Task
from cfbench.console import note
from cfbench.data.downloads import downloaded
from cfbench.data.json_rows import Row, read_json_lines
from cfbench.data.tables import SUFFIXES, read_table, tables_in
from cfbench.errors import UserError, brief


def read_rows(task: Task, split: str, data_dir: Path | None = None) -> Iterator[tuple[str, str, Row]]:
    """Each row after its file or split, and its place there. A table gives all its rows, whatever the split."""
    if table := task.table:
        paths, columns = _table_files(task, table, data_dir), _needed_columns(task, table)
        return ((name, *found) for path in paths for name in [str(path)] for found in read_table(path, columns, table))
    rows = enumerate(_read_split(task, split, data_dir), start=1)
    return ((f"split '{split}'", f"row {number}", row) for number, row in rows)


def _read_split(task: Task, split: str, data_dir: Path | None) -> Iterator[Row]:
    source = Path(task.dataset_path)
    layout = Path(task.dataset_name or "", f"{split}.jsonl")
    if source.is_absolute():
        if not (path := _plain_or_gzipped(source / layout)):
            raise UserError(f"The task '{task.task}' needs {source / layout}[.gz], which doesn't exist.")
        return (row for _, row in read_json_lines(path))
    layout = source.name / layout
    if folder := _data_folder(data_dir):
        if path := _plain_or_gzipped(folder / layout):
            return (row for _, row in read_json_lines(path))
        note(f"{folder / layout}[.gz] doesn't exist; asking the hub for {task.dataset_path}.")
    return _read_hub(task, split, layout)


def _data_folder(data_dir: Path | None) -> Path | None:
    if not (name := data_dir or os.environ.get("CFBENCH_DATA_DIR")):
        return None
    if not (folder := Path(name).expanduser()).is_dir():
        raise UserError(f"The data folder {folder} doesn't exist. Correct CFBENCH_DATA_DIR or --data-dir.")
    return folder


def _plain_or_gzipped(path: Path) -> Path | None:
    return next((file for file in (path, path.with_name(f"{path.name}.gz")) if file.is_file()), None)


def _needed_columns(task: Task, table: Table) -> list[str]:
    return [*task.columns.values(), *filter(None, [task.doc_to_target, table.split_by])]


def _table_files(task: Task, table: Table, data_dir: Path | None) -> list[Path]:
    source, folder = Path(task.dataset_path), _data_folder(data_dir)
    home = source if source.is_absolute() else folder and folder / source.name
    if home and (paths := tables_in(home)):
        return paths
    where = f"at {home}" if source.is_absolute() else f"in the folder DIR/{source.name}/ and give --data-dir DIR"
    if table.url:
        return [downloaded(table.url, f"Or get the file another way, and put it {where}.")]
    sentences = [
        f"The task '{task.task}' needs a file that you bring{f', and there is none at {home}' if home else ''}.",
        table.origin,
        f"Save it as one of {', '.join(SUFFIXES)}, with the columns {', '.join(_needed_columns(task, table))}.",
        f"Put it {where}.",
    ]
    raise UserError(" ".join(filter(None, sentences)))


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
