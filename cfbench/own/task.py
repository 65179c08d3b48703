"""From a user's model and file to the task that a task file would have given."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cfbench.config.files import validated
from cfbench.config.profile import Profile, load_profile
from cfbench.config.task import Table, Task
from cfbench.console import warn
from cfbench.data.labels import by_name
from cfbench.data.tables import tables_in
from cfbench.errors import UserError
from cfbench.own import asking
from cfbench.own.columns import Columns, find_columns
from cfbench.own.cues import cues_from_names
from cfbench.own.labels import (
    MISSING,
    NO_LABEL,
    Matches,
    Value,
    given_matches,
    match_values,
    output_names,
    position_of,
    read_values,
)
from cfbench.own.prompts import places_in, prompt_keys
from cfbench.own.sharing import SMALL_SHARE, editor_kinds, share_needed
from cfbench.own.showing import show_task
from cfbench.plan import choose_predictor
from cfbench.predictors.source import Source, resolve_source
from cfbench.settings import Settings


def own_task(settings: Settings, texts: int = 1, may_predict: bool = True) -> tuple[Task, Settings]:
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
    if source.family == "function":
        outputs = output_names(source, "A text." if len(columns.texts) == 1 else ("A text.", "Another."))
    values = read_values(paths, columns.texts, columns.label, columns.table) if columns.label else {}
    labels, in_order = _labels(settings.labels, outputs, values, source)
    style = settings.prompt_style or ("plain" if settings.prompt else None)
    settings = replace(settings, is_own=True, labels_in_order=in_order, prompt_style=style)
    task_with = partial(_task, settings, source, columns)
    apart = settings.train_share or share_needed(settings, profile)

    is_sure = columns.is_label_sure or bool(settings.label_map) or not outputs
    if (
        matches := match_values(values, labels, given_matches(settings.label_map, labels)) if is_sure else None
    ) is None:
        spelled = [value for value in values if value not in NO_LABEL]
        trial = task_with(labels, dict.fromkeys(values) | {value: i for i, value in enumerate(spelled)}, apart)
        agreed = asking.matches_by_agreement(trial, settings, spelled, may_predict)
        if outputs and not _are_named(labels):
            called = {position: values[value].text for value, position in agreed.items()}
            labels = [called.get(position, label) for position, label in enumerate(labels)]
        matches = dict.fromkeys(values) | agreed

    cues = cues_from_names(labels, len(columns.texts) > 1) | _given_cues(settings.cues, labels)
    is_prompted = "prompted" in editor_kinds(settings, profile)
    lacks_cues = is_prompted and len(cues) < len(labels)
    task = task_with(labels, matches, apart or SMALL_SHARE * bool(lacks_cues and paths))
    if lacks_cues and paths:
        cues = (asking.cues_from_rows(task, settings) if may_predict else dict.fromkeys(labels, "…")) | cues
    elif lacks_cues:
        settings = _without_prompted(settings, profile)
    if len(cues) == len(labels):
        task = task.model_copy(update={"cues": {label: cues[label] for label in labels}})
    show_task(task, settings, values, is_prompted)
    return task, settings


def _are_named(outputs: Sequence[str]) -> bool:
    return not all(name.startswith("LABEL_") for name in outputs)


def _columns(settings: Settings, paths: Sequence[Path], texts: int, labels: Sequence[str]) -> Columns:
    table = Table(encoding=settings.encoding, sheet=settings.sheet, header=settings.header, labels_optional=True)
    hints = places_in(settings.prompt)
    if paths:
        return find_columns(paths[0], table, settings.text_columns, settings.label_column, labels, hints)
    return Columns(hints if len(hints) == texts and all(hints) else ["text", "text_pair"][:texts], None, table)


def _labels(
    given: Sequence[str], outputs: list[str], values: dict[str, Value], source: Source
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
    return list(given) or outputs, source.family == "classifier" and not is_reordered


def _task(
    settings: Settings, source: Source, columns: Columns, labels: list[str], matches: Matches, apart: float
) -> Task:
    if len(columns.texts) == 1:
        fields = {"text": columns.texts[0]}
    else:
        names = [column.lower() for column in columns.texts]
        is_fit = all(re.fullmatch("[a-z][a-z0-9_]*", name) for name in names) and len(set(names)) == 2
        fields = dict(zip(names if is_fit else ["first", "second"], columns.texts, strict=True))
    file = settings.data.name if settings.data else "text"
    content: dict[str, Any] = {
        "task": re.sub(r"[^\w-]+", "-", file.partition(".")[0]).strip("-") or "data",
        "description": f"The texts of {file}.",
        "dataset_path": str(settings.data.resolve()) if settings.data else "",
        "table": columns.table.model_dump() | {"test_share": 1 - apart},
        "training_split": "train" if apart else None,
        "test_split": "test",
        "fields": fields,
        "doc_to_text": " ".join(f"{{{{{field}}}}}" for field in fields),
        "doc_to_choice": labels,
        "doc_to_target": columns.label,
        "label_values": {
            label: [value for value, own in matches.items() if own == i] for i, label in enumerate(labels)
        },
        "unlabelled": [value for value, own in matches.items() if own is None],
    }
    content |= prompt_keys(settings.prompt, fields, labels) if source.family == "causal" else {}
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
