"""Turning rows into examples: cleaning, exclusions, the train/test split, and the seeded order of the sample."""

import dataclasses
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, islice, tee, zip_longest
from pathlib import Path
from typing import Any, Self

from cfbench.config.expressions import evaluate, is_expression
from cfbench.config.files import Schema
from cfbench.config.task import TableOptions, Task
from cfbench.core import limits
from cfbench.core.console import note, warn
from cfbench.core.digests import digest, labels_digest, plain_digest
from cfbench.core.errors import UserError
from cfbench.core.inputs import once_in_a_run
from cfbench.core.text import Content, Example, Span, Texts, whole_characters
from cfbench.data.distractors import with_distractors
from cfbench.data.labels import ROWS_TO_INSPECT, Target, TargetReader, find_evidence, read_label
from cfbench.data.logs import logged_example
from cfbench.data.planting import MADE_UP, planted
from cfbench.data.sources import read_rows
from cfbench.data.text_files import DataRow

PLACES_SHOWN = 20
_ADDRESS_OR_HANDLE = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+|(?<!\w)@\w+")
SPARE_EXAMPLES = 20_000  # kept beyond the sample, to replace examples that the predictor can't take
SIZE_STEP = 1000  # a sample's size is rounded up to this, so that a suite's runs of other sizes share one reading
SAME_CONTEXT = "another row has the same context"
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
    conflicts: int = 0  # the number of texts whose rows have different labels


class Pool:
    """Collects examples and drops duplicates. With a `capacity`, it keeps only the first ones in the seeded order.

    Most rows of a large table then never become Example objects, which saves time and memory.

    Examples that share their editable text, such as the questions on one passage, are not independent. With
    `in_turns`, the seeded order has one example of every text before it has a second of any. With `one_each` as well,
    the second and later ones are excluded.

    A repeated text gets the label that most of its rows have. A tie leaves it without one, unless the pool
    `breaks_ties` by a hash.
    """

    def __init__(
        self, seed: int | str, capacity: int | None, in_turns: bool, one_each: bool, breaks_ties: bool
    ) -> None:
        self._breaks_ties = breaks_ties
        self._seed, self._capacity, self._in_turns, self._one_each = seed, capacity, in_turns, one_each
        self._kept: dict[str, tuple[str, Example]] = {}  # id: (sort key, example)
        self._seen: dict[int, int | None] = {}  # id as a number: the first label that was given
        self._conflicts: set[int] = set()
        self._votes: dict[str, Counter[int | None]] = {}  # for each repeated text that is kept, its rows' labels
        self._texts: set[int] = set()  # with `one_each`, the sort keys of all editable texts
        self._cutoff = ""  # the highest sort key kept, once the pool has been trimmed
        self._trim_at = 2 * (capacity or 0)
        self._excluded: Counter[str] = Counter()
        self._places: defaultdict[str, list[str]] = defaultdict(list)

    def exclude(self, place: str, reason: str) -> None:
        self._excluded[reason] += 1
        if place and len(self._places[reason]) < PLACES_SHOWN:
            self._places[reason].append(place)

    def add(
        self, id_: str, texts: Texts, label: int | None, row: int | None, place: str, make: Callable[[], Example]
    ) -> None:
        """Adds the example that `make` returns, which is called only if the example may be kept."""
        if (number := int(id_, 16)) in self._seen:
            self.exclude(place, "repeated text")
            if self._seen[number] is None:
                self._seen[number] = label
            elif label not in (None, self._seen[number]):
                self._conflicts.add(number)
            if id_ in self._kept:
                key, kept = self._kept[id_]
                self._votes.setdefault(id_, Counter([kept.label]))[label] += 1
                self._kept[id_] = key, min(kept, make(), key=_preference)
            return
        self._seen[number] = label
        if self._in_turns:
            key = _text_key(self._seed, texts)
            if self._one_each:
                self._texts.add(int(key, 16))
        else:
            key = _sort_key(self._seed, id_, row) if self._capacity else ""
        if not self._cutoff or key <= self._cutoff:
            self._kept[id_] = key, make()
            if self._capacity and len(self._kept) > self._trim_at:
                self._trim()

    def split(self) -> Split:
        """Returns the examples: in the seeded order if the pool has a capacity, and otherwise in the order added."""
        if self._capacity and self._kept:
            self._trim()
        for id_, votes in self._votes.items():
            key, example = self._kept[id_]
            self._kept[id_] = key, replace(example, label=self._majority(id_, votes))
        examples, usable, excluded = [example for _, example in self._kept.values()], len(self._seen), self._excluded
        if self._in_turns:
            examples = self._with_turns()
        if self._one_each:
            examples = [example for example in examples if not example.turn]
            usable, excluded = len(self._texts), excluded + Counter({SAME_CONTEXT: usable - len(self._texts)})
        if self._in_turns and self._capacity:
            examples = in_seeded_order(examples, self._seed)[: self._capacity]
        return Split(examples, excluded, usable, dict(self._places), len(self._conflicts))

    def _majority(self, id_: str, votes: Counter[int | None]) -> int | None:
        counts = {label: count for label, count in votes.items() if label is not None}
        leaders = [label for label, count in counts.items() if count == max(counts.values())]
        if len(leaders) > 1 and not self._breaks_ties:
            return None
        return min(leaders, key=partial(digest, id_), default=None)

    def _with_turns(self) -> list[Example]:
        """Numbers the examples of each text in the order of their ids, which are hashes."""
        counts, turns = Counter[str](), {}
        for id_ in sorted(self._kept):
            key = self._kept[id_][0]
            turns[id_] = counts[key]
            counts[key] += 1
        return [replace(example, turn=turns[id_]) for id_, (_, example) in self._kept.items()]

    def _trim(self) -> None:
        """Keeps the examples that have the lowest sort keys. Those that take turns share one, and stay together."""
        keys = sorted({key for key, _ in self._kept.values()})[: self._capacity]
        if len(keys) == self._capacity:
            self._cutoff = keys[-1]
        first = (item for item in self._kept.items() if item[1][0] <= keys[-1])
        self._kept = dict(sorted(first, key=lambda item: item[1][0]))
        self._votes = {id_: votes for id_, votes in self._votes.items() if id_ in self._kept}
        self._trim_at = max(self._trim_at, 2 * len(self._kept))


def _preference(example: Example) -> tuple[Any, ...]:
    """Orders duplicates, so that the order of the file does not decide which one is kept."""
    has_none = (example.label is None, not example.answers, not example.evidence)
    return *has_none, digest(example.id, example.label), example.answers, repr(example.evidence)


def in_seeded_order(examples: Iterable[Example], seed: int | str) -> list[Example]:
    """Sorts by a hash of the seed and the text (or row number), so a small sample is part of every larger one."""

    def place(example: Example) -> tuple[int, str]:
        if example.turn is None:
            return 0, _sort_key(seed, example.id, example.row)
        return example.turn, _text_key(seed, example.content.texts)

    return sorted(examples, key=place)


def _sort_key(seed: int | str, id_: str, row: int | None) -> str:
    return plain_digest((seed, id_ if row is None else row))


def _text_key(seed: int | str, texts: Texts) -> str:
    return plain_digest((seed, *texts.values()))


def _takes_turns(task: Task) -> bool:
    return task.sample_by == "context" or (task.sample_by == "text" and not task.labels)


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
    task: Task,
    split: str,
    data_dir: Path | None = None,
    seed: int | str = 0,
    most: int | None = None,
    only: Set[str] = frozenset(),
) -> Split:
    """Loads a split. With `most`, only that many examples are kept: the first ones in the seeded order.

    `only` holds the ids of the rows that a suite pins, if it does. All other rows are then skipped.
    """
    arguments = split, data_dir, seed, most, frozenset(only)
    loaded = once_in_a_run((_rows_key(task), *arguments), lambda: _read_examples(task, *arguments))
    if only and loaded.usable < len(only):
        raise UserError(
            f"The suite uses {len(only):,} pinned rows of '{task.task}', and this copy of its '{split}' split has "
            f"{loaded.usable:,} of them. Use the complete split, as the hub has it."
        )
    return replace(loaded, examples=planted(task, loaded.examples, for_training=False)) if task.shortcut else loaded


def load_sample(task: Task, seed: int, limit: int, data_dir: Path | None = None, only: Set[str] = frozenset()) -> Split:
    """Loads the test split in the seeded order. The sample is its first `limit` examples that fit the predictor."""
    if not task.shortcut:
        most = math.ceil(limit / SIZE_STEP) * SIZE_STEP + SPARE_EXAMPLES
        split = load_split(task, task.test_split, data_dir, seed, most, only)
        if split.conflicts:
            ties = ", and a tie leaves it without a label" if task.table else ""
            note(
                f"{split.conflicts:,} of the {split.usable:,} texts to sample from in '{task.task}' are repeated with "
                f"conflicting labels. Each gets the label of most of its rows{ties}."
            )
        if repeats := sum(bool(example.turn) for example in split.examples[:limit]):
            size = min(limit, len(split.examples))
            warn(
                f"The {size:,} examples of '{task.task}' have only {size - repeats:,} different texts. Intervals and "
                "tests take the examples to be independent, so they overstate the certainty. "
                f"For one example of each text, give --limit {size - repeats}."
            )
        return split
    # Planting changes the texts, and with them the order, so all examples are planted first and sorted afterwards.
    split = load_split(task, task.test_split, data_dir)
    return replace(split, examples=in_seeded_order(split.examples, seed))


def _read_examples(
    task: Task,
    split: str,
    data_dir: Path | None,
    seed: int | str = 0,
    most: int | None = None,
    only: Set[str] = frozenset(),
) -> Split:
    table = task.table
    # In a published split every row keeps a label, since trained models and suites' pins rest on them.
    pool = Pool(seed, most, _takes_turns(task), task.sample_by == "context", breaks_ties=not table)
    columns, fixed_columns, cleaned = task.columns, task.fixed_fields, partial(clean, task)
    labelled = lru_cache(limits.LABELS, typed=True)(lambda value: Target(read_label(task, value)))
    is_one_file, target, by_row = Path(task.dataset_path).is_file(), task.doc_to_target, task.sample_by == "row"
    splitting = table if table and table.test_share < 1 else None
    targets = None if task.labels else TargetReader(task, cleaned)
    read = partial(read_rows, task, split, data_dir)
    rows = with_distractors(task.distractors, read, pool.exclude) if task.distractors else read()
    if task.log:
        return _logged_examples(task, split, rows, pool, only)
    if targets and task.decision == "choice" and target:
        rows, first = tee(rows)
        targets.inspect(row for _, _, row in islice(first, ROWS_TO_INSPECT))
        del first  # or it would keep every row in memory
    for number, (source, place, row) in enumerate(rows):
        try:
            texts = read_fields(task, columns, row)
            fixed = read_fields(task, fixed_columns, row) if fixed_columns else {}
            own = targets.read(row) if targets else labelled(_cell(row, target))
            given = own.options if own.answer is None else (own.answer,)
            id_ = plain_digest((*texts.values(), *fixed.values(), *given))  # as `Example.id`, without making one
            if only and id_ not in only:
                continue
            # Rows that differ only in their fixed fields go to the same split. Translated data sets are split by row
            # number, so that all languages get the same split.
            group = str(number) if by_row else plain_digest(texts.values()) if fixed or given else id_
            if splitting and _assign_split(splitting, group, texts, row) != split:
                continue
            evidence: tuple[Span, ...] | None = ()
            if task.evidence:
                raw = {field: str(_cell(row, columns[field])) for field in texts}
                evidence = find_evidence(task.evidence, row, raw, texts, cleaned)
        except UserError as error:
            if table and table.skips_unusable_rows:
                pool.exclude(place, str(error).removesuffix("."))
                continue
            raise UserError(f"Task '{task.task}', {source}, {place}: {error}") from error
        where = "" if not table else place if is_one_file else f"{Path(source).name} {place}"
        has_target = own.label is not None or bool(own.answers) or own.answer is not None
        problem = own.problem or ("evidence that is not in the text" if evidence is None else None)
        if reason := _reason_to_exclude(task, texts, has_target, problem):
            pool.exclude(where, reason)
        else:
            kept_row = number if by_row else None
            make = partial(example_from, texts, fixed, own, kept_row, evidence or ())
            pool.add(id_, texts, own.label, kept_row, where, make)
    return _not_empty(task, split, pool.split())


def _logged_examples(
    task: Task, split: str, rows: Iterable[tuple[str, str, DataRow]], pool: Pool, only: Set[str]
) -> Split:
    """A faulty row is left out, since any log of some size has one."""
    for _, place, row in rows:
        try:
            example = logged_example(task, row)
        except UserError as error:
            pool.exclude(place, str(error).removesuffix("."))
            continue
        texts, table = example.content.texts, task.table
        is_split = table and table.test_share < 1 and _assign_split(table, plain_digest(texts.values()), texts, row)
        if (only and example.id not in only) or (is_split or split) != split:
            continue
        if reason := _reason_to_exclude(task, texts, has_target=True, problem=None):
            pool.exclude(place, reason)
        else:
            pool.add(example.id, texts, None, None, place, partial(replace, example))
    return _not_empty(task, split, pool.split())


def _not_empty(task: Task, split: str, result: Split) -> Split:
    if not result.examples:
        reasons = f" (left out: {describe_exclusions(result.excluded)})" if result.excluded else ""
        fix = "Check the table: it needs enough rows for each split." if task.table else "Check the task file."
        raise UserError(f"The '{split}' split of '{task.task}' has no usable rows{reasons}. {fix}")
    return result


def example_from(
    texts: Texts, fixed: Texts, target: Target, row: int | None = None, evidence: tuple[Span, ...] = ()
) -> Example:
    content = Content.of(texts, fixed, target.options, target.answer)
    return Example(content, target.label, row, answers=target.answers, evidence=evidence)


def training_examples(task: Task, data_dir: Path | None = None) -> list[Example]:
    """Returns the training split in a fixed order, without any text that is also in the test split."""
    if task.training_split is None:
        raise UserError(
            f"Training, calibration and few-shot prompts need training data, and the task '{task.task}' has no "
            "'training_split'. Add one, or use a classifier with --profile quick, which needs none."
        )
    return once_in_a_run((_rows_key(task), "training", data_dir), lambda: _training_examples(task, data_dir))


def _rows_key(task: Task) -> str:
    """A task's runs share its examples, also with its twins."""
    return task.model_dump_json(exclude={"task", "description", "twin"})


def _training_examples(task: Task, data_dir: Path | None) -> list[Example]:
    assert task.training_split
    is_split_by_text = task.table and not task.table.split_by and task.sample_by != "row"
    test_examples = [] if is_split_by_text else _read_examples(task, task.test_split, data_dir).examples

    def text_of(example: Example) -> str:
        return example.id if example.turn is None else _text_key("", example.content.texts)

    held_out = set(map(text_of, test_examples))
    examples = [e for e in _read_examples(task, task.training_split, data_dir).examples if text_of(e) not in held_out]
    if not examples:
        raise UserError(f"Every training text of '{task.task}' is also in its test split. Keep the two apart.")
    examples = [example for example in examples if example.label is not None or example.answers] or examples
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
    return whole_characters(text).strip()


def word_count(texts: Texts) -> int:
    """Counts the runs of non-space characters. This length depends on no tokenizer."""
    return sum(len(text.split()) for text in texts.values())


def read_fields(task: Task, columns: dict[str, str], row: DataRow) -> Texts:
    fields = {}
    for field, column in columns.items():
        if not isinstance(text := row.get(column), str):
            text = "" if (value := _cell(row, column)) is None else str(value)
        if len(text) > limits.TEXT_CHARACTERS:
            raise limits.too_long_a_text()
        fields[field] = clean(task, text)
    return fields


def _cell(row: DataRow, source: str | None) -> Any:
    """Returns the single value of a column or an expression."""
    if source is None:
        return None
    if isinstance(value := row[source] if source in row else evaluate(source, row), (list, dict)):
        kind = "expression" if is_expression(source) else "column"
        raise UserError(f"The {kind} '{source}' must hold text, not a list or an object.")
    return value


def _assign_split(table: TableOptions, group: str, texts: Texts, row: DataRow) -> str:
    """Returns 'train' or 'test' by a hash, so the split does not depend on the order of rows or files."""
    if table.split_by:
        value = row[table.split_by]
        group = "" if value is None else str(value).strip().removesuffix(".0")
        if not group and all(texts.values()):
            raise UserError(f"The column '{table.split_by}' is empty, and it decides the row's split. Fill it in.")
    return "test" if int(plain_digest(("split", group))[:8], 16) < table.test_share * 16**8 else "train"


def _reason_to_exclude(task: Task, texts: Texts, has_target: bool, problem: str | None) -> str | None:
    if not all(texts.values()):
        return "empty text"
    if problem:
        return problem
    if not has_target and not (task.table and task.table.labels_optional):
        return "no label" if task.labels else "no right answer"
    if task.max_words and word_count(texts) > task.max_words:
        return f"over {task.max_words} words"
    if task.shortcut and any(map(MADE_UP.search, texts.values())):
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
        return cls(examples=examples_digest(examples), ids=ids)

    def select(self, task: Task, examples: Sequence[Example]) -> list[Example]:
        """Returns the pinned examples in the given order, with their pinned labels, and others for missing ones.

        Labels are pinned because a split may contain the same text twice with different labels.
        """
        labels = {id_: number for number, label in enumerate(task.labels) for id_ in self.ids.get(label, "").split()}
        chosen = [
            replace(example, label=labels[id_]) for example in examples if (id_ := example.id[:ID_LENGTH]) in labels
        ]
        if examples_digest(chosen) == self.examples:
            return chosen
        warn(
            f"This copy of '{task.task}' has {len(chosen):,} of the {len(labels):,} training rows that the suite pins, "
            "so others take the place of the rest. Your results can be entered all the same. Those that depend on a "
            "model trained or calibrated on other rows are ranked apart from the board's, by their gain over random."
        )
        others = [example for example in examples if example.id[:ID_LENGTH] not in labels]
        return chosen + others[: len(labels) - len(chosen)]
