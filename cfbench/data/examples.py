"""Turning rows into examples: cleaning, exclusions, the train/test split, and the seeded order of the sample."""

import dataclasses
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Self

from cfbench.config.files import Schema
from cfbench.config.task import TableOptions, Task
from cfbench.core import limits
from cfbench.core.digests import digest, labels_digest, plain_digest
from cfbench.core.errors import UserError, unknown
from cfbench.core.text import Example, Fields, editable
from cfbench.data.labels import read_label
from cfbench.data.planting import MADE_UP, planted
from cfbench.data.sources import read_rows
from cfbench.data.text_files import DataRow

PLACES_SHOWN = 20
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can encode half a character, which tokenizers reject
_ADDRESS_OR_HANDLE = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+|(?<!\w)@\w+")
SPARE_EXAMPLES = 20_000  # kept beyond the sample, to replace examples that the predictor can't take
SUFFIX = ".training.json"  # of the files that hold a suite's TrainingRows
ID_LENGTH = 12  # TrainingRows keeps this many of an id's 16 hex digits. Its digest of whole ids catches collisions


@dataclass
class Split:
    """The usable examples of one split, with counts of the rows that were excluded."""

    examples: list[Example]
    excluded: Counter[str]  # the number of rows excluded for each reason
    usable: int = 0  # the number of usable rows; `examples` may hold only the first of them in a seeded order
    # For each reason, where the first excluded rows are in a user's table
    places: dict[str, list[str]] = dataclasses.field(default_factory=dict)


class Pool:
    """Collects examples and drops duplicates. With a `capacity`, it keeps only the first ones in the seeded order.

    Most rows of a large table then never become Example objects, which saves time and memory.
    """

    def __init__(self, seed: int | str, capacity: int | None) -> None:
        self._seed, self._capacity = seed, capacity
        self._kept: dict[str, tuple[str, Example]] = {}  # id: (sort key, example)
        self._seen: set[int] = set()
        self._cutoff = ""  # the highest sort key kept, once the pool has been trimmed
        self._excluded: Counter[str] = Counter()
        self._places: defaultdict[str, list[str]] = defaultdict(list)

    def exclude(self, place: str, reason: str) -> None:
        self._excluded[reason] += 1
        if place and len(self._places[reason]) < PLACES_SHOWN:
            self._places[reason].append(place)

    def add(self, id_: str, fields: Fields, label: int | None, row: int | None, place: str) -> None:
        if (number := int(id_, 16)) in self._seen:
            self.exclude(place, "repeated text")
            if id_ in self._kept:
                # If duplicates have different labels, the order of the file must not decide which one is kept.
                key, kept = self._kept[id_]
                duplicates = (kept, Example(fields, label, row))
                chosen = min(duplicates, key=lambda example: (example.label is None, digest(id_, example.label)))
                self._kept[id_] = key, chosen
            return
        self._seen.add(number)
        key = _sort_key(self._seed, id_, row) if self._capacity else ""
        if not self._cutoff or key < self._cutoff:
            self._kept[id_] = key, Example(fields, label, row)
            if self._capacity and len(self._kept) > 2 * self._capacity:
                self._trim()

    def split(self) -> Split:
        """Returns the examples: in the seeded order if the pool has a capacity, and otherwise in the order added."""
        if self._capacity and self._kept:
            self._trim()
        examples = [example for _, example in self._kept.values()]
        return Split(examples, self._excluded, len(self._seen), dict(self._places))

    def _trim(self) -> None:
        first = sorted(self._kept.items(), key=lambda item: item[1][0])[: self._capacity]
        self._kept, self._cutoff = dict(first), first[-1][1][0]


def in_seeded_order(examples: Iterable[Example], seed: int | str) -> list[Example]:
    """Sorts by a hash of the seed and the text (or row number), so a small sample is part of every larger one."""
    return sorted(examples, key=lambda example: _sort_key(seed, example.id, example.row))


def _sort_key(seed: int | str, id_: str, row: int | None) -> str:
    return plain_digest((seed, id_ if row is None else row))


def describe_exclusions(excluded: Counter[str], places: dict[str, list[str]] | None = None) -> str:
    """Returns a summary such as 'empty text: 2 (line 4, line 9); no label: 1'."""
    parts = []
    for reason, count in excluded.most_common():
        part = f"{reason}: {count:,}"
        if shown := (places or {}).get(reason):
            more = ", …" if count > len(shown) else ""
            part += f" ({', '.join(shown)}{more})"
        parts.append(part)
    return "; ".join(parts)


def load_split(
    task: Task, split: str, data_dir: Path | None = None, seed: int | str = 0, most: int | None = None
) -> Split:
    """Loads a split. With `most`, only that many examples are kept: the first ones in the seeded order."""
    loaded = _read_examples(task, split, data_dir, seed, most)
    return replace(loaded, examples=planted(task, loaded.examples, for_training=False)) if task.shortcut else loaded


def load_sample(task: Task, seed: int, limit: int, data_dir: Path | None = None) -> Split:
    """Loads the test split in the seeded order. The sample is its first `limit` examples that fit the predictor."""
    if not task.shortcut:
        return load_split(task, task.test_split, data_dir, seed, limit + SPARE_EXAMPLES)
    # Planting changes the texts, and with them the order, so all examples are planted first and sorted afterwards.
    split = load_split(task, task.test_split, data_dir)
    return replace(split, examples=in_seeded_order(split.examples, seed))


def _read_examples(
    task: Task, split: str, data_dir: Path | None, seed: int | str = 0, most: int | None = None
) -> Split:
    pool, columns, table = Pool(seed, most), task.all_columns, task.table
    label_of = lru_cache(limits.LABELS, typed=True)(partial(read_label, task))
    is_one_file, target, by_row = Path(task.dataset_path).is_file(), task.doc_to_target, task.sample_by == "row"
    splitting = table if table and table.test_share < 1 else None
    rows = read_rows(task.model_copy(update={"fields": columns}), split, data_dir)  # with the fixed fields' columns
    for number, (source, place, row) in enumerate(rows):
        try:
            fields, label = _fields(task, columns, row), label_of(_cell(row, target))
            id_ = plain_digest(fields.values())
            # Rows that differ only in their fixed fields go to the same split. Translated data sets are split by row
            # number, so that all languages get the same split.
            texts = editable(fields) if task.fixed_fields else fields
            group = str(number) if by_row else plain_digest(texts.values()) if task.fixed_fields else id_
            if splitting and _assign_split(splitting, group, texts, row) != split:
                continue
        except UserError as error:
            raise UserError(f"Task '{task.task}', {source}, {place}: {error}") from error
        where = "" if not table else place if is_one_file else f"{Path(source).name} {place}"
        if reason := _reason_to_exclude(task, texts, label):
            pool.exclude(where, reason)
        else:
            pool.add(id_, fields, label, number if by_row else None, where)
    if not (result := pool.split()).examples:
        reasons = f" (left out: {describe_exclusions(result.excluded)})" if result.excluded else ""
        fix = "Check the table: it needs enough rows for each split." if table else "Check the task file."
        raise UserError(f"The '{split}' split of '{task.task}' has no usable rows{reasons}. {fix}")
    return result


def training_examples(task: Task, data_dir: Path | None = None) -> list[Example]:
    """Returns the training split in a fixed order, without any text that is also in the test split."""
    if task.training_split is None:
        raise UserError(
            f"Training, calibration and few-shot prompts need training data, and the task '{task.task}' has no "
            "'training_split'. Add one, or use a classifier with --profile quick, which needs none."
        )
    is_split_by_text = task.table and not task.table.split_by and task.sample_by == "text"
    test_examples = [] if is_split_by_text else _read_examples(task, task.test_split, data_dir).examples
    held_out = {example.id for example in test_examples}
    examples = [e for e in _read_examples(task, task.training_split, data_dir).examples if e.id not in held_out]
    if not examples:
        raise UserError(f"Every training text of '{task.task}' is also in its test split. Keep the two apart.")
    examples = [example for example in examples if example.label is not None] or examples
    return in_seeded_order(planted(task, examples, for_training=True) if task.shortcut else examples, "training")


def labels_in_turn(examples: list[Example]) -> list[Example]:
    """Reorders the examples to cycle through the labels, so every prefix is as balanced as the data allows."""
    by_label: dict[int | None, list[Example]] = {}
    for example in examples:
        by_label.setdefault(example.label, []).append(example)
    return [example for example in chain(*zip_longest(*by_label.values())) if example]


def examples_digest(examples: Iterable[Example]) -> str:
    return labels_digest((example.id, example.label) for example in examples)


def clean(task: Task, text: str) -> str:
    """Applies the task's replacements and anonymisation to a text, and strips it."""
    for old, new in task.replace.items():
        text = text.replace(old, new)
    if text.isascii() and "\r" not in text and not task.anonymise:
        return text.strip()
    if task.table:  # a text's id, and so its split, must not depend on the system that saved the file
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    if task.anonymise:
        text = _ADDRESS_OR_HANDLE.sub("@user", text)
    return _LONE_SURROGATE.sub("\ufffd", text).strip()


def word_count(fields: Fields) -> int:
    """Counts the runs of non-space characters in the editable fields. This length depends on no tokenizer."""
    return sum(len(text.split()) for text in editable(fields).values())


def _fields(task: Task, columns: dict[str, str], row: DataRow) -> Fields:
    fields = {}
    for field, column in columns.items():
        if not isinstance(text := row.get(column), str):
            text = "" if (value := _cell(row, column)) is None else str(value)
        if len(text) > limits.TEXT_CHARACTERS:
            raise limits.too_long_a_text()
        fields[field] = clean(task, text)
    return fields


def _cell(row: DataRow, column: str | None) -> Any:
    if column is None:
        return None
    if column not in row:
        raise unknown("column", column, row)
    if isinstance(value := row[column], (list, dict)):
        raise UserError(f"The column '{column}' must hold text, not a list or an object.")
    return value


def _assign_split(table: TableOptions, group: str, fields: Fields, row: DataRow) -> str:
    """Returns 'train' or 'test' by a hash, so the split does not depend on the order of rows or files."""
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


class TrainingRows(Schema):
    """The training rows that a suite pins, so that every copy of the data set trains the same models."""

    examples: str  # the digest of the ids and labels, as recorded in training recipes
    ids: dict[str, str]  # for each label, the shortened ids separated by spaces

    @classmethod
    def of(cls, task: Task, examples: Sequence[Example]) -> Self:
        ids = {
            label: " ".join(sorted(example.id[:ID_LENGTH] for example in examples if example.label == number))
            for number, label in enumerate(task.labels)
        }
        return cls(examples=labels_digest((example.id, example.label) for example in examples), ids=ids)

    def select(self, task: Task, examples: Sequence[Example]) -> list[Example]:
        """Returns the pinned examples in the given order, with their pinned labels.

        Labels are pinned because a split may contain the same text twice with different labels.
        """
        labels = {id_: number for number, label in enumerate(task.labels) for id_ in self.ids.get(label, "").split()}
        chosen = [
            replace(example, label=labels[id_]) for example in examples if (id_ := example.id[:ID_LENGTH]) in labels
        ]
        if labels_digest((example.id, example.label) for example in chosen) != self.examples:
            raise UserError(
                f"The suite trains and calibrates on {len(labels):,} pinned rows of '{task.task}', and this copy of "
                f"its training split matches {len(chosen):,}. Use the complete split, as the hub has it."
            )
        return chosen
