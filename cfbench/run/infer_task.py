"""Inferring a task from a user's model and file, in place of a task file."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cfbench.attribution.registry import find_methods
from cfbench.config.files import validated
from cfbench.config.profile import Profile, load_profile
from cfbench.config.settings import Settings, parse_names
from cfbench.config.task import TableOptions, Task
from cfbench.core.console import note, warn
from cfbench.core.errors import UserError
from cfbench.data.columns import Columns, find_columns
from cfbench.data.headers import TEXT_NAMES, folded
from cfbench.data.labels import by_name
from cfbench.data.tables import open_table, tables_in
from cfbench.predictors.source import PredictorSource, resolve_source
from cfbench.run import infer_cues
from cfbench.run.infer_cues import cues_from_names
from cfbench.run.infer_labels import (
    MISSING,
    NO_LABEL,
    LabelValue,
    Matches,
    given_matches,
    match_values,
    output_names,
    position_of,
    read_values,
    says_nothing,
)
from cfbench.run.infer_prompt import fixed_fields, is_name, places_in, prompt_keys
from cfbench.run.plan import choose_predictor

TRAINING_SHARE, SMALL_SHARE = 0.5, 0.25  # of the rows: to train on, and for less than training


def infer_task(settings: Settings, texts: int = 1, may_predict: bool = True) -> tuple[Task, Settings]:
    """Without `settings.data`, an example has so many `texts`. A dry run may not predict, and so makes do."""
    paths = tables_in(settings.data) if settings.data else []
    if settings.data and not paths:
        raise UserError(f"There is no table at {settings.data}. Give --data a file, or a folder of them.")
    profile = load_profile(settings.profile, None, settings.include_paths)
    source = resolve_source(spec := choose_predictor(profile, settings))
    if settings.prompt and source.family != "causal":
        raise UserError(f"Only a causal language model takes --prompt, and {source.model} is none. Leave it out.")
    outputs = output_names(source, "") if source.family == "classifier" and not spec.training else []
    columns = _columns(settings, paths, texts, settings.labels or outputs)
    fixed = _fixed_fields(settings, paths, columns, texts)
    if source.family == "function":
        outputs = output_names(source, "A text." if len(columns.texts) == 1 else ("A text.", "Another."))
    values = read_values(paths, columns.texts, columns.label, columns.table) if columns.label else {}
    labels, in_order = _labels(settings.labels, outputs, values, source)
    if in_order and labels != outputs and len(columns.texts) == 1 and 0 in by_name(outputs, ["entailment"]):
        warn(
            f"--labels only renames this model's outputs ({', '.join(outputs)}), which judge a pair of texts. For "
            "zero-shot classification, give as the model a function from texts to each label's probability."
        )
    style = settings.prompt_style or ("plain" if settings.prompt else None)
    settings = replace(settings, is_own=True, labels_in_order=in_order, prompt_style=style)
    task_with = partial(_task, settings, source, columns, fixed)
    apart = settings.train_share or share_needed(settings, profile)

    is_sure = columns.is_label_sure or bool(settings.label_map) or not outputs
    if (
        matches := match_values(values, labels, given_matches(settings.label_map, labels)) if is_sure else None
    ) is None:
        spelled = [value for value in values if value not in NO_LABEL]
        trial = task_with(labels, dict.fromkeys(values) | {value: i for i, value in enumerate(spelled)}, apart)
        agreed = infer_cues.matches_by_agreement(trial, settings, spelled, may_predict)
        if outputs and not _are_named(labels):
            called = {position: values[value].text for value, position in agreed.items()}
            labels = [called.get(position, label) for position, label in enumerate(labels)]
        matches = dict.fromkeys(values) | agreed

    cues = cues_from_names(labels, len(columns.texts) > 1) | _given_cues(settings.cues, labels)
    is_prompted = "prompted" in editor_kinds(settings, profile)
    lacks_cues = is_prompted and len(cues) < len(labels)
    task = task_with(labels, matches, apart or SMALL_SHARE * bool(lacks_cues and paths))
    if lacks_cues and paths:
        cues = (infer_cues.cues_from_rows(task, settings) if may_predict else dict.fromkeys(labels, "…")) | cues
    elif lacks_cues:
        settings = _without_prompted(settings, profile)
    if len(cues) == len(labels):
        task = task.model_copy(update={"cues": {label: cues[label] for label in labels}})
    show_task(task, settings, values, is_prompted)
    return task, settings


def _are_named(outputs: Sequence[str]) -> bool:
    return not all(name.startswith("LABEL_") for name in outputs)


def _columns(settings: Settings, paths: Sequence[Path], texts: int, labels: Sequence[str]) -> Columns:
    table = TableOptions(encoding=settings.encoding, sheet=settings.sheet, header=settings.header, labels_optional=True)
    hints = places_in(settings.prompt)
    names = list(filter(is_name, hints))
    if paths:
        if len(names) > 2 and not settings.text_columns:
            hints = [_edited_placeholder(names)]
        return find_columns(paths[0], table, settings.text_columns, settings.label_column, labels, hints)
    if len(names) == texts > 1 and settings.text_columns:
        edited = [name for name in names if folded(name) in map(folded, settings.text_columns)]
        if not len(edited) == len(settings.text_columns) <= 2:
            raise UserError(f"Give --text-column one or two of the prompt's placeholders: {', '.join(names)}.")
        return Columns(edited, None, table)
    if len(names) == texts > 2:
        return Columns([_edited_placeholder(names)], None, table)
    return Columns(hints if len(hints) == texts and all(hints) else ["text", "text_pair"][:texts], None, table)


def _edited_placeholder(names: Sequence[str]) -> str:
    """Of more than two: `text`, or the first if it alone is named like a text."""
    if found := [name for name in names if folded(name) in ("text", "")]:
        return found[0]
    if [name for name in names if folded(name) in TEXT_NAMES] == [names[0]]:
        return names[0]
    raise UserError(
        f"Can't tell which of the prompt's placeholders ({', '.join(names)}) is the text to explain. Name it with "
        "--text-column, or a pair's with two. The others are filled in and never edited."
    )


def _fields(columns: Columns) -> dict[str, str]:
    """The editable fields' names, with their columns."""
    if len(columns.texts) == 1:
        return {"text": columns.texts[0]}
    names = [column.lower() for column in columns.texts]
    is_fit = all(re.fullmatch("[a-z][a-z0-9_]*", name) for name in names) and len(set(names)) == 2
    return dict(zip(names if is_fit else ["first", "second"], columns.texts, strict=True))


def _fixed_fields(settings: Settings, paths: Sequence[Path], columns: Columns, texts: int) -> dict[str, str]:
    """The prompt's other placeholders, with their columns. Without a table, each needs one of the `texts`."""
    if not settings.prompt:
        return {}
    if paths:
        names = open_table(paths[0], columns.texts, columns.table).names
    else:
        names = list(filter(is_name, places_in(settings.prompt))) if texts > len(columns.texts) else []
    fixed = fixed_fields(settings.prompt, _fields(columns), names)
    if columns.label in fixed.values() and not settings.label_column:
        raise UserError(
            f"--prompt holds the column {columns.label!r}, which seems to have the labels. Take it out of the prompt, "
            "or give --label-column with the labels' column or none."
        )
    return fixed


def _labels(
    given: Sequence[str], outputs: list[str], values: dict[str, LabelValue], source: PredictorSource
) -> tuple[list[str], bool]:
    """The task's labels, and whether they are in the order of a classifier's outputs."""
    if not outputs:
        own = sorted(value.text for spelled, value in values.items() if spelled not in MISSING)
        are_numbers = source.family == "causal" and all(spelled.lstrip("-").isdecimal() for spelled in values)
        if len(found := list(given) or own * (not are_numbers)) < 2:
            raise UserError(f"{source.model} needs the words to choose from, as in --labels negative,positive.")
        return found, False
    if given and len(given) != len(outputs):
        raise UserError(
            f"--labels names {len(given)} labels, and the model has {len(outputs)} outputs "
            f"({', '.join(outputs[:20])}). Name each, in their order."
        )
    is_reordered = bool(given) and set(by_name(given, outputs)) == set(range(len(outputs)))
    if source.family == "function" and _are_named(outputs) and given and not is_reordered:
        raise UserError(f"The function names its labels itself ({', '.join(outputs[:20])}). Leave out --labels.")
    if is_reordered and not _are_named(outputs):  # LABEL_1,LABEL_0: a predictor takes such outputs by position
        given = [label for _, label in sorted(zip(by_name(given, outputs), given, strict=True))]
    for place, (label, position) in enumerate(zip(given, by_name(given, outputs), strict=True)):
        if not is_reordered and position not in (None, place) and not says_nothing(label):
            raise UserError(
                f"--labels gives the name {label!r} to the model's output {outputs[place]!r}, though another output "
                f"is called so. Name the outputs in their order: {', '.join(outputs[:20])}."
            )
    return list(given) or outputs, source.family == "classifier" and not is_reordered


def _task(
    settings: Settings,
    source: PredictorSource,
    columns: Columns,
    fixed: dict[str, str],
    labels: list[str],
    matches: Matches,
    apart: float,
) -> Task:
    fields = _fields(columns)
    file = settings.data.name if settings.data else "text"
    content: dict[str, Any] = {
        "task": re.sub(r"[^\w-]+", "-", file.partition(".")[0]).strip("-") or "data",
        "description": f"The texts of {file}.",
        "dataset_path": str(settings.data.resolve()) if settings.data else "",
        "table": columns.table.model_dump() | {"test_share": 1 - apart},
        "training_split": "train" if apart else None,
        "test_split": "test",
        "fields": fields,
        "fixed_fields": fixed,
        "doc_to_text": " ".join(f"{{{{{field}}}}}" for field in fields),
        "doc_to_choice": labels,
        "doc_to_target": columns.label,
        "label_values": {
            label: [value for value, own in matches.items() if own == i] for i, label in enumerate(labels)
        },
        "unlabelled": [value for value, own in matches.items() if own is None],
    }
    content |= prompt_keys(settings.prompt, fields, labels, fixed) if source.family == "causal" else {}
    return validated(Task, content, "The labels and prompt")


def _given_cues(entries: Sequence[str], labels: Sequence[str]) -> dict[str, str]:
    cues = {}
    for entry in entries:
        label, _, words = entry.partition("=")
        if not words.strip():
            raise UserError(
                f"Can't read --cue {entry}. Write LABEL=WORDS, as in --cue '{labels[0]}=words that suit it :'."
            )
        cues[labels[position_of(label, labels)]] = words.strip()
    return cues


def _without_prompted(settings: Settings, profile: Profile) -> Settings:
    problem = "The editor needs to know what the labels mean. Give --labels, --cue, or texts with --data."
    if settings.strategies:
        raise UserError(problem)
    warn(f"{problem} It is left out.")
    return replace(settings, strategies=[name for name in profile.strategies if name not in profile.editors])


def _strategy_names(settings: Settings, profile: Profile) -> list[str]:
    names = [choice.name for choice in parse_names(settings.strategies)] or profile.strategies
    return list(profile.editors) if names == ["all"] else names


def editor_kinds(settings: Settings, profile: Profile) -> set[str]:
    return {profile.editors[name].kind for name in _strategy_names(settings, profile) if name in profile.editors}


def share_needed(settings: Settings, profile: Profile) -> float:
    predictor, known = choose_predictor(profile, settings), find_methods(settings.include_paths, settings.functions)
    if predictor.training or editor_kinds(settings, profile) - {"prompted"}:
        return TRAINING_SHARE
    choices = [choice for choice in parse_names(settings.methods) if choice.name in known]
    uses_resources = any(
        known[one.name].uses == "donors" or one.options.get("generator", "mlm") != "mlm" for one in choices
    )
    return SMALL_SHARE * bool(uses_resources or predictor.num_fewshot or predictor.calibration_texts)


def show_task(task: Task, settings: Settings, values: dict[str, LabelValue], is_prompted: bool) -> None:
    if settings.data:
        texts = " and ".join(map(repr, task.columns.values()))
        labels = f"labels in {task.doc_to_target!r}" if task.doc_to_target else "no labels"
        sheet = f", sheet {task.table.sheet!r}" if task.table and task.table.sheet else ""
        note(f"Data: {settings.data.name}{sheet}, with texts in {texts} and {labels}.")
    if task.fixed_fields:
        fixed = ", ".join(map(repr, task.fixed_fields.values()))
        note(f"Filled into the prompt, and never scored or edited: {fixed}. --text-column names what is.")
    if task.table and task.training_split:
        note(f"{1 - task.table.test_share:.0%} of the rows are kept apart, for training, cues or calibration.")
    note("Labels:")
    for position, label in list(enumerate(task.labels))[:30]:
        spelled = ", ".join(repr(values[value].text) for value in task.label_values[label] if value in values)
        parts = [f"output {position}"] * settings.labels_in_order + [f"{spelled} in the file"] * bool(spelled)
        parts += [f"cue {task.cues[label]!r}"] if is_prompted and task.cues else []
        note(f"  {label}: {'; '.join(parts)}".rstrip(": "))
    if len(task.labels) > 30:
        note(f"  and {len(task.labels) - 30} more")
    if unlabelled := [repr(values[value].text) for value in task.unlabelled if value in values]:
        note(f"  no label: {', '.join(unlabelled[:30])} in the file")
