"""Task files: a data set, what the model decides about each row, and the prompts and cues for it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from cfbench.config import expressions, templates
from cfbench.config.files import Schema, builtin_folder, overlay, read_with_includes, read_yaml, validated, yaml_files
from cfbench.core import limits
from cfbench.core.errors import UserError, unknown
from cfbench.core.text import QUESTION, THOUGHTS, Decision

NAME_PATTERN = r"^\w[\w.+-]*$"
SHORTCUTS = {
    "single": "a made-up word decides the label",
    "context": "a made-up word decides the label only where a second one is present",
    "ordered": "the first of two made-up words decides the label",
}
TWIN = "twin"
ROLES = ("system", "user", "assistant", "tool", THOUGHTS)
LOG_PROMPT = "Context:\n{{passages}}\n\nQuestion: {{question}}"
REPLY_TOKENS = 512
# lm-eval's decoding settings, each with the values that mean greedy decoding.
_GREEDY = {"do_sample": ("false", "no"), "temperature": ("0", "0.0"), "top_p": ("1", "1.0"), "num_beams": ("1",)}


class Chat(Schema):
    user: str
    answer: str = ""  # how the assistant's answer begins; the label is its next word


class TableOptions(Schema):
    """How to read and split a data set that is one or more tables with no splits of its own."""

    url: str | None = Field(default=None, pattern="^https?://")  # downloaded once if the data folder has no file
    origin: str = ""  # where to get the data, shown when it is missing
    test_share: float = Field(default=0.2, gt=0, le=1)
    split_by: str | None = None  # rows with the same value here go to the same split; by default the text decides
    encoding: str | None = None
    sheet: str | None = None
    header: bool = True  # without one, the columns are called 1, 2, …
    labels_optional: bool = False  # rows without a label are kept
    keeps_broken_lines: bool = False  # a line that is not JSON becomes a row of one cell, and is not refused
    skips_unusable_rows: bool = False  # a row with a list for a text, for example, is left out and not refused


class Generation(Schema):
    """How an answer is generated. Decoding is always greedy."""

    until: list[Annotated[str, Field(min_length=1)]] = []  # the answer ends before the first of these strings
    plain_until: list[Annotated[str, Field(min_length=1)]] = []  # further such strings, which don't apply in a chat
    max_gen_toks: PositiveInt = 32

    @model_validator(mode="before")
    @classmethod
    def _only_greedy(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        for key, value in content.items():
            if key == "top_k" or (key in _GREEDY and str(value).lower() not in _GREEDY[key]):
                raise ValueError(
                    f"an answer must be the same every time, so decoding is always greedy. Remove '{key}: {value}'"
                )
        return {key: value for key, value in content.items() if key not in _GREEDY}

    @field_validator("until", mode="before")
    @classmethod
    def _until_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Log(Schema):
    """Where a log's rows have their chat, or their question and passages. Each value is a column, a path or Jinja."""

    messages: str | None = None
    tools: str | None = None
    question: str | None = None
    passages: str | None = None
    answer: str | None = None  # a chat's is its last message, unless this names another
    generate: bool = False  # the model writes an answer even where the log has one
    sources: list[Literal["system", "user", "assistant", "tool", "thoughts"]] = []  # by default, all
    explain_thoughts: bool = False  # the thoughts' sentences are the statements, and not the answer's

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if bool(self.messages) == bool(self.passages) or bool(self.passages) != bool(self.question):
            raise ValueError("give either 'messages', or 'question' and 'passages'")
        return self

    def takes(self, role: str) -> bool:
        """Tell whether this role's texts are sources."""
        return not self.sources or role in self.sources

    @property
    def task_keys(self) -> dict[str, Any]:
        """The keys that a task has by default if it reads this log."""
        return {
            "fields": {"passages": self.messages or self.passages},
            "fixed_fields": {QUESTION: self.messages or self.question},
            "doc_to_text": f"{LOG_PROMPT}\nAnswer:",
            "chat": {"user": LOG_PROMPT},
            "doc_to_target": None,
            "output_type": "generate_until",
            "generation_kwargs": {"plain_until": ["\n\n"], "max_gen_toks": REPLY_TOKENS},
            "statements": True,
            "defaults": {"unit": "sentence", "top_k": [1, 2, 3]},
        }


class Distractors(Schema):
    """Turns a column that has one passage into a list of passages, by adding the most similar ones of other rows."""

    column: str
    count: PositiveInt = 2
    max_words: PositiveInt = 100  # of a passage. Rows with a longer one are not used


class Defaults(Schema):
    """What a run of the task uses where the user gives none. Each key is the command-line option of that name."""

    unit: Literal["token", "word", "sentence", "passage"] | None = None
    top_k: list[PositiveInt] = []
    levels: list[Annotated[int, Field(ge=1, le=100)]] = []
    metric: Literal["mask_percent", "drop"] | None = None
    strategies: list[str] = []

    @field_validator("top_k", "levels", mode="before")
    @classmethod
    def _numbers_as_list(cls, value: Any) -> Any:
        return str(value).split(",") if isinstance(value, str | int) else value

    @field_validator("strategies", mode="before")
    @classmethod
    def _strategies_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if self.top_k and self.levels:
            raise ValueError("give 'levels' or 'top_k', but not both")
        return self


class Metadata(Schema, extra="allow"):
    version: str = "1"


class Task(Schema):
    is_inferred: ClassVar[bool] = False

    task: str = Field(pattern=NAME_PATTERN)
    description: str = ""
    tag: list[str] = []
    dataset_path: str
    dataset_name: str | None = None
    table: TableOptions | None = None
    training_split: str | None = None
    test_split: str
    sample_by: Literal["text", "row", "context"] = "text"  # "context" keeps one row for each editable text
    doc_to_text: str
    # The labels, or the source of each row's own options. A source is a column or an expression (expressions.py).
    doc_to_choice: list[str] | str | None = None
    output_type: Literal["multiple_choice", "generate_until", "loglikelihood"] = "multiple_choice"
    generation_kwargs: Generation = Generation()
    gen_prefix: str = ""  # the words with which the answer begins. They are given, and what follows is explained
    log: Log | None = None  # the rows are chats, or questions with retrieved passages
    distractors: Distractors | None = None
    statements: bool = False  # each sentence of an answer is explained by itself
    length_normalised: bool = False  # as lm-eval's acc_norm
    doc_to_target: str | None = "label"  # the source of the label, the right option, or the right or given answer
    evidence: str | None = None  # the source of quotations
    label_values: dict[str, list[str]] = {}  # label: the values that stand for it in the data
    unlabelled: list[str] = []  # the values that mean a row has no label
    fields: dict[str, str] = {}  # field name: source. Use `columns`, which also fills in the default
    fixed_fields: dict[str, str] = {}  # placeholder: source. Filled from the row, and never edited
    replace: dict[str, str] = {}
    anonymise: bool = False
    max_words: PositiveInt | None = None
    min_editor_words: PositiveInt = 1
    shortcut: Literal["single", "context", "ordered"] | None = None
    twin: bool = False  # an altered copy of the predictor is explained
    chat: Chat | None = None
    tuned_prompt: str | None = None
    cues: dict[str, str] = {}
    defaults: Defaults = Defaults()
    profiles: dict[str, dict[str, Any]] = {}
    metadata: Metadata = Metadata()

    @property
    def labels(self) -> list[str]:
        """The labels that all examples share. There are none if the decision is a choice or an answer."""
        return self.doc_to_choice if isinstance(self.doc_to_choice, list) else []

    @property
    def decision(self) -> Decision:
        return "answer" if self.output_type != "multiple_choice" else "label" if self.labels else "choice"

    @property
    def columns(self) -> dict[str, str]:
        """Returns the source of each editable field: a column or an expression."""
        if self.fields:
            return self.fields
        names = [name for name in templates.variables(self.doc_to_text) if name not in self.fixed_fields]
        return {"text": names[0]} if len(names) == 1 else {name: name for name in names}

    @property
    def all_columns(self) -> dict[str, str]:
        """Returns the source of every field: first the editable fields, then the fixed ones."""
        return self.columns | self.fixed_fields

    @property
    def needed_columns(self) -> list[str]:
        """Returns the columns of the data that the task reads."""
        options = self.doc_to_choice if isinstance(self.doc_to_choice, str) else None
        logged = [self.log.tools, self.log.answer] if self.log else []
        sources = filter(None, [*self.all_columns.values(), options, self.doc_to_target, self.evidence, *logged])
        return list(dict.fromkeys(column for source in sources for column in expressions.columns_in(source)))

    @model_validator(mode="before")
    @classmethod
    def _keys_of_a_log(cls, content: Any) -> Any:
        if not (isinstance(content, dict) and content.get("log")):
            return content
        keys = Log.model_validate(content["log"]).task_keys
        if "doc_to_text" in content:  # a prompt of its own is the user's whole message
            keys["chat"] = None
        merged = {key: keys[key] | content.get(key, {}) for key in ("fixed_fields", "generation_kwargs")}
        return keys | content | merged

    @field_validator("tag", mode="before")
    @classmethod
    def _tag_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("description", mode="before")
    @classmethod
    def _blank_description(cls, value: Any) -> Any:
        return value or ""

    @field_validator("doc_to_text")
    @classmethod
    def _column_or_template(cls, value: str) -> str:
        return f"{{{{{value}}}}}" if value.isidentifier() else value

    @field_validator("doc_to_choice", mode="before")
    @classmethod
    def _labels_or_source(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and all(isinstance(label, str | int | float) for label in value):
            if not 2 <= len(value) <= limits.LABELS:
                raise ValueError(f"give at least 2 labels and at most {limits.LABELS}, not {len(value)}")
        elif value is not None and not (
            isinstance(value, str) and (value.isidentifier() or expressions.is_expression(value))
        ):
            raise ValueError(
                'give a list of labels, as in [negative, positive], or each row\'s options, as in "{{[a, b, c]}}"'
            )
        return value

    @field_validator("doc_to_target", mode="before")
    @classmethod
    def _position_or_source(cls, value: Any, info: ValidationInfo) -> Any:
        choices, table = info.data.get("doc_to_choice"), info.data.get("table")
        if isinstance(value, int) and isinstance(choices, str):
            position = f"{{{{{value}}}}}"
            if table and not table.header:
                raise ValueError(f'write "{value}" in quotes for that column, or "{position}" for that position')
            return position
        return _as_column(value.strip(), isinstance(choices, list)) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_decision(self) -> Self:
        if self.doc_to_choice is None and self.decision != "answer":
            raise ValueError(
                "The key 'doc_to_choice' is missing. Add the labels or each row's options, or for an answer in words "
                "add 'output_type: generate_until'"
            )
        if self.doc_to_choice is not None and self.decision == "answer":
            raise ValueError(f"with 'output_type: {self.output_type}' there is no choice. Remove 'doc_to_choice'")
        for key in ("twin", "shortcut", "cues", "label_values"):
            if getattr(self, key) and not self.labels:
                raise ValueError(f"'{key}' needs a list of labels in 'doc_to_choice', and this task has no labels")
        if (self.statements and self.decision != "answer") or (self.log and not self.statements):
            raise ValueError("only an answer in words has 'statements', and a log always has them")
        if self.distractors and not (self.log and self.log.passages == self.distractors.column):
            raise ValueError("'distractors' makes a list of passages, so 'log' must name its column as the 'passages'")
        if self.gen_prefix and self.log and not self.log.generate:
            raise ValueError("'gen_prefix' begins an answer that the model writes, so a log needs 'generate' with it")
        if self.gen_prefix and self.labels:
            raise ValueError("'gen_prefix' is only for choices and answers. With labels, use 'answer' under 'chat'")
        if self.length_normalised and self.decision != "choice":
            raise ValueError("'length_normalised' is only for a choice among each row's own options. Remove it")
        if self.generation_kwargs != Generation() and self.output_type != "generate_until":
            raise ValueError("'generation_kwargs' needs 'output_type: generate_until'")
        if self.output_type == "loglikelihood" and not self.doc_to_target:
            raise ValueError("with 'output_type: loglikelihood', doc_to_target must name the answers' column")
        if self.shortcut and (self.evidence or self.sample_by == "context"):
            raise ValueError("a shortcut can't be planted in a task that has 'evidence' or 'sample_by: context'")
        return self

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len({label.strip().casefold() for label in self.labels} - {""}) < len(self.labels):
            raise ValueError("the labels in doc_to_choice must differ, and none may be empty")
        for key, entries in (("cues", self.cues), ("label_values", self.label_values)):
            if entries and set(entries) != set(self.labels):
                raise ValueError(f"{key} needs exactly one entry for each label: {', '.join(self.labels)}")
        if self.table and (self.training_split or "train", self.test_split) != ("train", "test"):
            raise ValueError("a table is split in two, so write 'training_split: train' and 'test_split: test'")
        if self.table and self.table.test_share == 1 and self.training_split:
            raise ValueError("a 'test_share' of 1 leaves no row for the 'training_split'")
        if self.doc_to_target is None and not (self.log or (self.table and self.table.labels_optional)):
            wanted = "labels'" if self.labels else "right answers'"
            raise ValueError(
                f"doc_to_target must name the {wanted} column, unless the table says 'labels_optional: true'"
            )
        if self.shortcut and not self.training_split:
            raise ValueError("a predictor must learn the shortcut, so add a 'training_split'")
        if self.twin and not self.training_split:
            raise ValueError("a twin's words are chosen on labelled training texts, so add a 'training_split'")
        if self.twin and self.shortcut:
            raise ValueError("a task can have a planted shortcut or a twin, but not both")
        if not self.columns:
            raise ValueError("doc_to_text must name the text's column, as in 'Review: {{text}}'")
        if both := sorted(self.fixed_fields.keys() & {*self.columns, *self.columns.values()}):
            raise ValueError(f"'{both[0]}' names both a text and a fixed field. Rename it in 'fixed_fields'")
        if self.shortcut and self.fixed_fields:
            raise ValueError("a shortcut can't be planted in a task that has 'fixed_fields'")
        for template in (self.doc_to_text, self.chat.user if self.chat else None, self.tuned_prompt):
            if template is not None:
                templates.with_markers(template, self.columns, self.fixed_fields)
        for template in (self.gen_prefix, self.chat.answer if self.chat else ""):
            templates.with_markers(template, {}, self.fixed_fields)
        if not self.needed_columns:  # finding them also checks the expressions
            raise ValueError("the task's fields must read a column of the data")
        return self


class InferredTask(Task):
    """A task that cfbench made from the user's options, table and model, with what else it found out about them."""

    is_inferred: ClassVar[bool] = True

    predictor: dict[str, Any] = Field({}, exclude=True)  # keys of `PredictorSpec` that follow from the inference
    typical_units: int = Field(0, exclude=True)  # the median length of the texts, where the levels suit it


def _as_column(target: str, has_labels: bool) -> str:
    """Removes the braces around a lone column's name. A column of labels may also be written as {{gold-label}}."""
    name = target.removeprefix("{{").removesuffix("}}").strip()
    try:
        expressions.columns_in(target)
    except ValueError:
        return name if has_labels else target
    return name if name.isidentifier() or (has_labels and re.fullmatch(r"[\w./-]+", name)) else target


def load_task_file(path: Path) -> Task:
    content: dict[str, Any] = {}
    for file, layer in read_with_includes(path, builtin_folder()):
        # A data folder is named relative to the file that names it, wherever the command runs.
        if str(layer.get("dataset_path")).startswith(("./", "../")):
            layer["dataset_path"] = str((file.parent / layer["dataset_path"]).resolve())
        if isinstance(inherited := content.get("profiles"), dict) and isinstance(layer.get("profiles"), dict):
            layer["profiles"] = overlay(inherited, layer["profiles"])
        content |= layer
    return validated(Task, content, str(path))


class TaskIndex:
    """The built-in task files and those in `include_paths`, by task, group and tag name."""

    def __init__(self, include_paths: Sequence[Path] = ()) -> None:
        self.files: dict[str, Path] = {}
        self.groups: dict[str, list[str]] = {}
        for path in yaml_files(builtin_folder(), include_paths, "task"):
            self._add(path)

    def _add(self, path: Path) -> None:
        content = read_yaml(path)
        name = content.get("task")
        if "group" in content and isinstance(name, list):
            self.groups[str(content["group"])] = [str(member) for member in name]
        elif name is not None:
            name = str(name)
            if name in self.files and not self.files[name].samefile(path):
                raise UserError(f"The task '{name}' is defined in {self.files[name]} and in {path}. Rename one.")
            self.files[name] = path
            tags = content.get("tag") or []
            for tag in tags if isinstance(tags, list) else [tags]:
                self.groups.setdefault(str(tag), []).append(name)

    def load(self, names: Sequence[str]) -> list[Task]:
        """Loads tasks, each named as a task, group, tag or YAML file.

        A suffix `+RULE` plants that shortcut, and `+twin` makes the task one that explains a twin of the predictor.
        """
        wanted: list[tuple[Path, str | None]] = []
        for name in names:
            base, plus, rule = name.rpartition("+")
            if not plus or name in self.files or name in self.groups or _is_yaml(name):
                wanted += [(path, None) for path in self._paths(name)]
            elif rule == TWIN:
                wanted += [(path, TWIN) for path in self._paths(base)]
            elif rule in SHORTCUTS or rule == "shortcuts":
                wanted += [
                    (path, shortcut)
                    for path in self._paths(base)
                    for shortcut in SHORTCUTS
                    if rule in (shortcut, "shortcuts")
                ]
            else:
                raise unknown("shortcut", rule, [*SHORTCUTS, "shortcuts", TWIN])
        return [_with_suffix(load_task_file(path), rule) for path, rule in dict.fromkeys(wanted)]

    def _paths(self, name: str) -> list[Path]:
        if _is_yaml(name):
            return [Path(name)]
        members = [name] if name in self.files else self.groups.get(name, [name])
        for member in members:
            if member not in self.files:
                raise unknown("task", member, [*self.files, *self.groups])
        return [self.files[member] for member in members]


def _is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def _with_suffix(task: Task, suffix: str | None) -> Task:
    if suffix is None:
        return task
    change: dict[str, Any]
    if suffix == TWIN:
        change, sentence = {"twin": True}, "The predictor is a twin, which reads some words differently."
    else:
        change, sentence = {"shortcut": suffix}, f"Planted: {SHORTCUTS[suffix]}."
    name, description = f"{task.task}+{suffix}", f"{task.description} {sentence}".strip()
    return validated(Task, task.model_dump() | {"task": name, "description": description} | change, name)
