"""From rows to examples: cleaning, exclusions and the seeded order that picks the sample."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

from cfbench.config.task import Table, Task
from cfbench.data.labels import read_label
from cfbench.data.lines import Row
from cfbench.data.sources import read_rows
from cfbench.digests import digest
from cfbench.errors import UserError, unknown
from cfbench.shortcuts.planting import MADE_UP, planted
from cfbench.text import Example, Fields

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half a character; tokenizers can't take it
_ADDRESS_OR_HANDLE = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+|(?<!\w)@\w+")


@dataclass
class Split:
    examples: list[Example]
    excluded: Counter[str]  # reason: rows


def load_split(task: Task, split: str, data_dir: Path | None = None) -> Split:
    found = _read_split(task, split, data_dir)
    return Split(planted(task, found.examples, for_training=False), found.excluded) if task.shortcut else found


def load_sample(task: Task, seed: int, data_dir: Path | None = None) -> Split:
    """The test split, in the order from whose start the sample is taken."""
    split = load_split(task, task.test_split, data_dir)
    return Split(in_seeded_order(split.examples, seed), split.excluded)


def _read_split(task: Task, split: str, data_dir: Path | None) -> Split:
    kept: dict[str, Example] = {}
    excluded: Counter[str] = Counter()
    columns = task.columns
    for number, (place, row) in enumerate(read_rows(task, split, data_dir)):
        try:
            example = _example(task, columns, row, number)
            if task.table and _side(task.table, example, row) != split:
                continue
        except UserError as error:
            raise UserError(f"Task '{task.task}', {place}: {error}") from error
        if reason := _reason_to_exclude(task, example):
            excluded[reason] += 1
        elif twin := kept.get(example.id):
            excluded["repeated text"] += 1
            # Where the twins' labels differ, the file's order must not decide which one stays.
            kept[example.id] = min(twin, example, key=lambda candidate: digest(candidate.id, candidate.label))
        else:
            kept[example.id] = example
    if not kept:
        reasons = f" (left out: {describe_exclusions(excluded)})" if excluded else ""
        fix = "Check the table: it needs enough rows for both splits." if task.table else "Check the task file."
        raise UserError(f"The '{split}' split of '{task.task}' has no usable rows{reasons}. {fix}")
    return Split(list(kept.values()), excluded)


def training_examples(task: Task, data_dir: Path | None = None) -> list[Example]:
    """The training split in a fixed order, without the texts that the evaluation split also has."""
    if task.training_split is None:
        raise UserError(
            f"Training, calibration and few-shot prompts need training data, and the task '{task.task}' has no "
            "'training_split'. Add one, or use a classifier with --profile quick, which needs none."
        )
    held_out = {example.id for example in _read_split(task, task.test_split, data_dir).examples}
    examples = [e for e in _read_split(task, task.training_split, data_dir).examples if e.id not in held_out]
    if not examples:
        raise UserError(f"Every training text of '{task.task}' is also in its test split. Keep the two apart.")
    return in_seeded_order(planted(task, examples, for_training=True) if task.shortcut else examples, "training")


def in_seeded_order(examples: Iterable[Example], seed: int | str) -> list[Example]:
    """An order by the texts alone, or by the rows' numbers, so that a small sample is part of every larger one."""
    return sorted(examples, key=lambda example: digest(seed, example.id if example.row is None else example.row))


def labels_in_turn(examples: list[Example]) -> list[Example]:
    """Reordered so that every leading part is as balanced as the data allows."""
    by_label: dict[int | None, list[Example]] = {}
    for example in examples:
        by_label.setdefault(example.label, []).append(example)
    return [example for example in chain(*zip_longest(*by_label.values())) if example]


def examples_digest(examples: Iterable[Example]) -> str:
    return digest(sorted((example.id, example.label) for example in examples))


def describe_exclusions(excluded: Counter[str]) -> str:
    return "; ".join(f"{reason}: {count:,}" for reason, count in excluded.most_common())


def clean(task: Task, text: str) -> str:
    for old, new in task.replace.items():
        text = text.replace(old, new)
    if task.table:  # or the system that saved the file would decide a text's id, and so its split
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    if task.anonymise:
        text = _ADDRESS_OR_HANDLE.sub("@user", text)
    return _LONE_SURROGATE.sub("\ufffd", text).strip()


def word_count(fields: Fields) -> int:
    """Runs of non-space characters: a length that no tokenizer has a say in."""
    return sum(len(text.split()) for text in fields.values())


def _example(task: Task, columns: dict[str, str], row: Row, number: int) -> Example:
    for column in (*columns.values(), task.doc_to_target):
        if column not in row:
            raise unknown("column", column, row)
    fields = {}
    for field, column in columns.items():
        if isinstance(value := row[column], list | dict):
            raise UserError(f"The column '{column}' must hold text, not a list or an object.")
        fields[field] = clean(task, "" if value is None else str(value))
    return Example(fields, read_label(task, row[task.doc_to_target]), number if task.sample_by == "row" else None)


def _side(table: Table, example: Example, row: Row) -> str:
    """By a hash, so that any copy of the data gives the same split, whatever its order or its files."""
    group = example.id if example.row is None else str(example.row)  # translations share rows, not texts
    if table.split_by:
        value = row[table.split_by]
        group = "" if value is None else str(value).strip().removesuffix(".0")
        if not group and all(example.fields.values()):
            raise UserError(f"The column '{table.split_by}' is empty, and it decides the row's split. Fill it in.")
    return "test" if int(digest("split", group, length=8), 16) < table.test_share * 16**8 else "train"


def _reason_to_exclude(task: Task, example: Example) -> str | None:
    if not all(example.fields.values()):
        return "empty text"
    if example.label is None:
        return "no label"
    if task.max_words and word_count(example.fields) > task.max_words:
        return f"over {task.max_words} words"
    if task.shortcut and any(map(MADE_UP.search, example.fields.values())):
        return "has a made-up word already"
    return None
