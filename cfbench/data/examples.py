"""From rows to examples: cleaning, exclusions, and the seeded order that picks the sample."""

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
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half a character; tokenizers can't take it
_ADDRESS_OR_HANDLE = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+|(?<!\w)@\w+")
SPARE_EXAMPLES = 20_000  # kept beyond the sample, for those that the predictor can't take
SUFFIX = ".training.json"
ID_LENGTH = 12  # of an id's 16 hex digits. `examples` is a digest of the whole ids, so a chance match is noticed


@dataclass
class Split:
    examples: list[Example]
    excluded: Counter[str]  # reason: rows
    usable: int = 0  # of which `examples` may hold only the first in a seeded order
    places: dict[str, list[str]] = dataclasses.field(
        default_factory=dict
    )  # by reason: the first rows of a user's table


class Pool:
    """Most rows of a large table never become examples, which is what makes it quick."""

    def __init__(self, seed: int | str, most: int | None) -> None:
        self._seed, self._most = seed, most
        self._kept: dict[str, tuple[str, Example]] = {}  # by id, after its lot
        self._seen: set[int] = set()
        self._last = ""  # the lot of the last one kept, once some were dropped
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
                # Where the twins' labels differ, the file's order must not decide which one stays.
                lot, twin = self._kept[id_]
                twins = (twin, Example(fields, label, row))
                self._kept[id_] = lot, min(twins, key=lambda one: (one.label is None, digest(id_, one.label)))
            return
        self._seen.add(number)
        lot = _lot(self._seed, id_, row) if self._most else ""
        if not self._last or lot < self._last:
            self._kept[id_] = lot, Example(fields, label, row)
            if self._most and len(self._kept) > 2 * self._most:
                self._drop_the_rest()

    def split(self) -> Split:
        if self._most and self._kept:
            self._drop_the_rest()
        return Split([one for _, one in self._kept.values()], self._excluded, len(self._seen), dict(self._places))

    def _drop_the_rest(self) -> None:
        first = sorted(self._kept.items(), key=lambda item: item[1][0])[: self._most]
        self._kept, self._last = dict(first), first[-1][1][0]


def in_seeded_order(examples: Iterable[Example], seed: int | str) -> list[Example]:
    """An order by the texts alone, or by the rows' numbers, so that a small sample is part of every larger one."""
    return sorted(examples, key=lambda example: _lot(seed, example.id, example.row))


def _lot(seed: int | str, id_: str, row: int | None) -> str:
    return plain_digest((seed, id_ if row is None else row))


def describe_exclusions(excluded: Counter[str], places: dict[str, list[str]] | None = None) -> str:
    parts = []
    for reason, count in excluded.most_common():
        own = (places or {}).get(reason, [])
        parts.append(f"{reason}: {count:,}" + f" ({', '.join(own)}{', …' * (count > len(own))})" * bool(own))
    return "; ".join(parts)


def load_split(
    task: Task, split: str, data_dir: Path | None = None, seed: int | str = 0, most: int | None = None
) -> Split:
    """With `most`, only so many are kept: the first in the seed's order."""
    found = _read_examples(task, split, data_dir, seed, most)
    return replace(found, examples=planted(task, found.examples, for_training=False)) if task.shortcut else found


def load_sample(task: Task, seed: int, limit: int, data_dir: Path | None = None) -> Split:
    """The test split, in the order from whose start the sample is taken."""
    split = load_split(task, task.test_split, data_dir, seed, None if task.shortcut else limit + SPARE_EXAMPLES)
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
    held_out = (
        set() if is_split_by_text else {one.id for one in _read_examples(task, task.test_split, data_dir).examples}
    )
    examples = [e for e in _read_examples(task, task.training_split, data_dir).examples if e.id not in held_out]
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


def _side(table: TableOptions, group: str, fields: Fields, row: DataRow) -> str:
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


class TrainingRows(Schema):
    examples: str  # the digest that recipes record
    ids: dict[str, str]  # by label, separated by spaces

    @classmethod
    def of(cls, task: Task, examples: Sequence[Example]) -> Self:
        ids = {
            label: " ".join(sorted(one.id[:ID_LENGTH] for one in examples if one.label == number))
            for number, label in enumerate(task.labels)
        }
        return cls(examples=labels_digest((one.id, one.label) for one in examples), ids=ids)

    def select(self, task: Task, examples: Sequence[Example]) -> list[Example]:
        """The pinned ones, in the given order. Their labels are pinned too: a split may repeat a text with another."""
        labels = {id_: number for number, label in enumerate(task.labels) for id_ in self.ids.get(label, "").split()}
        chosen = [replace(one, label=labels[id_]) for one in examples if (id_ := one.id[:ID_LENGTH]) in labels]
        if labels_digest((one.id, one.label) for one in chosen) != self.examples:
            raise UserError(
                f"The suite trains and calibrates on {len(labels):,} pinned rows of '{task.task}', and this copy of "
                f"its training split matches {len(chosen):,}. Use the complete split, as the hub has it."
            )
        return chosen
