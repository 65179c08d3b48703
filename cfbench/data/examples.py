"""From rows to examples: cleaning, exclusions and the seeded order that picks the sample."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from cfbench.config.task import Table, Task
from cfbench.data import limits
from cfbench.data.json_rows import Row
from cfbench.data.labels import read_label
from cfbench.data.pool import Pool, Split, describe_exclusions, in_seeded_order
from cfbench.data.sources import read_rows
from cfbench.digests import labels_digest, plain_digest
from cfbench.errors import UserError, unknown
from cfbench.shortcuts.planting import MADE_UP, planted
from cfbench.text import Example, Fields, editable

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half a character; tokenizers can't take it
_ADDRESS_OR_HANDLE = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+|(?<!\w)@\w+")


SPARE_EXAMPLES = 20_000  # kept beyond the sample, for those that the predictor can't take


def load_split(
    task: Task, split: str, data_dir: Path | None = None, seed: int | str = 0, most: int | None = None
) -> Split:
    """With `most`, only so many are kept: the first in the seed's order."""
    found = _read_split(task, split, data_dir, seed, most)
    return replace(found, examples=planted(task, found.examples, for_training=False)) if task.shortcut else found


def load_sample(task: Task, seed: int, limit: int, data_dir: Path | None = None) -> Split:
    """The test split, in the order from whose start the sample is taken."""
    split = load_split(task, task.test_split, data_dir, seed, None if task.shortcut else limit + SPARE_EXAMPLES)
    return replace(split, examples=in_seeded_order(split.examples, seed))


def _read_split(task: Task, split: str, data_dir: Path | None, seed: int | str = 0, most: int | None = None) -> Split:
    pool, columns, table = Pool(seed, most), task.all_columns, task.table
    label_of = lru_cache(limits.LABELS, typed=True)(partial(read_label, task))
    is_one_file, target, by_row = Path(task.dataset_path).is_file(), task.doc_to_target, task.sample_by == "row"
    splitting = table if table and table.test_share < 1 else None
    rows = read_rows(task.model_copy(update={"fields": columns}), split, data_dir)  # with the fixed fields' columns
    for number, (source, place, row) in enumerate(rows):
        try:
            fields, label = _fields(task, columns, row), label_of(_cell(row, target))
            id_ = plain_digest(fields.values())
            # Rows that differ only in their fixed fields stay on one side. Translations share rows, not texts.
            texts = editable(fields) if task.fixed_fields else fields
            group = str(number) if by_row else plain_digest(texts.values()) if task.fixed_fields else id_
            if splitting and _side(splitting, group, texts, row) != split:
                continue
        except UserError as error:
            raise UserError(f"Task '{task.task}', {source}, {place}: {error}") from error
        where = "" if not table else place if is_one_file else f"{Path(source).name} {place}"
        if reason := _reason_to_exclude(task, texts, label):
            pool.exclude(where, reason)
        else:
            pool.add(id_, fields, label, number if by_row else None, where)
    if not (found := pool.split()).examples:
        reasons = f" (left out: {describe_exclusions(found.excluded)})" if found.excluded else ""
        fix = "Check the table: it needs enough rows for each split." if table else "Check the task file."
        raise UserError(f"The '{split}' split of '{task.task}' has no usable rows{reasons}. {fix}")
    return found


def training_examples(task: Task, data_dir: Path | None = None) -> list[Example]:
    """The training split in a fixed order, without the texts that the evaluation split also has."""
    if task.training_split is None:
        raise UserError(
            f"Training, calibration and few-shot prompts need training data, and the task '{task.task}' has no "
            "'training_split'. Add one, or use a classifier with --profile quick, which needs none."
        )
    is_split_by_text = task.table and not task.table.split_by and task.sample_by == "text"
    held_out = set() if is_split_by_text else {one.id for one in _read_split(task, task.test_split, data_dir).examples}
    examples = [e for e in _read_split(task, task.training_split, data_dir).examples if e.id not in held_out]
    if not examples:
        raise UserError(f"Every training text of '{task.task}' is also in its test split. Keep the two apart.")
    examples = [example for example in examples if example.label is not None] or examples
    return in_seeded_order(planted(task, examples, for_training=True) if task.shortcut else examples, "training")


def labels_in_turn(examples: list[Example]) -> list[Example]:
    """Reordered so that every leading part is as balanced as the data allows."""
    by_label: dict[int | None, list[Example]] = {}
    for example in examples:
        by_label.setdefault(example.label, []).append(example)
    return [example for example in chain(*zip_longest(*by_label.values())) if example]


def examples_digest(examples: Iterable[Example]) -> str:
    return labels_digest((example.id, example.label) for example in examples)


def clean(task: Task, text: str) -> str:
    for old, new in task.replace.items():
        text = text.replace(old, new)
    if text.isascii() and "\r" not in text and not task.anonymise:
        return text.strip()
    if task.table:  # or the system that saved the file would decide a text's id, and so its split
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    if task.anonymise:
        text = _ADDRESS_OR_HANDLE.sub("@user", text)
    return _LONE_SURROGATE.sub("\ufffd", text).strip()


def word_count(fields: Fields) -> int:
    """Runs of non-space characters: a length that no tokenizer has a say in."""
    return sum(len(text.split()) for text in editable(fields).values())


def _fields(task: Task, columns: dict[str, str], row: Row) -> Fields:
    fields = {}
    for field, column in columns.items():
        if not isinstance(text := row.get(column), str):
            text = "" if (value := _cell(row, column)) is None else str(value)
        if len(text) > limits.TEXT_CHARACTERS:
            raise limits.too_long_a_text()
        fields[field] = clean(task, text)
    return fields


def _cell(row: Row, column: str | None) -> Any:
    if column is None:
        return None
    if column not in row:
        raise unknown("column", column, row)
    if isinstance(value := row[column], (list, dict)):
        raise UserError(f"The column '{column}' must hold text, not a list or an object.")
    return value


def _side(table: Table, group: str, fields: Fields, row: Row) -> str:
    """By a hash, so that any copy of the data gives the same split, whatever its order or its files."""
    if table.split_by:
        value = row[table.split_by]
        group = "" if value is None else str(value).strip().removesuffix(".0")
        if not group and all(fields.values()):
            raise UserError(f"The column '{table.split_by}' is empty, and it decides the row's split. Fill it in.")
    return "test" if int(plain_digest(("split", group))[:8], 16) < table.test_share * 16**8 else "train"


def _reason_to_exclude(task: Task, fields: Fields, label: int | None) -> str | None:
    if not all(fields.values()):
        return "empty text"
    if label is None and not (task.table and task.table.labels_optional):
        return "no label"
    if task.max_words and word_count(fields) > task.max_words:
        return f"over {task.max_words} words"
    if task.shortcut and any(map(MADE_UP.search, fields.values())):
        return "has a made-up word already"
    return None
