"""The model's labels, and which of them each value in the file stands for."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cfbench.config.task import TableOptions
from cfbench.core import limits
from cfbench.core.console import warn
from cfbench.core.errors import UserError, unknown
from cfbench.data.labels import by_name, spelling
from cfbench.data.tables import read_table
from cfbench.models.files import model_config
from cfbench.predictors.source import PredictorSource
from cfbench.predictors.user_functions import call_function, find_function

MISSING = {"na", "n/a", "#n/a", "nan", "null", "?", "-", "unlabeled", "unlabelled"}
NO_LABEL = MISSING | {"none", "unknown"}  # these two may be classes, unless the model says otherwise
_TRUTHS = {"false": 0, "no": 0, "true": 1, "yes": 1}


class LabelValue(NamedTuple):
    """A label as the file first spells it."""

    text: str
    place: str


Matches = dict[str, int | None]  # by a value's `spelling`: its label's position, or None for no label


def says_nothing(name: str) -> bool:
    return bool(re.fullmatch(r"((label|class)[ _-]?)?(-?\d+|[a-z])( stars?)?|true|false|yes|no", spelling(name)))


def output_names(source: PredictorSource, trial: str | tuple[str, ...]) -> list[str]:
    """What a classifier or a function calls its outputs. A function is tried on this text."""
    if source.family == "function":
        probabilities, names = call_function(find_function(source.model), [trial, trial])
        count = probabilities.shape[1]
    elif source.adapter and source.adapter_has_head:
        from cfbench.models.loading import adapter_outputs

        names, count = [], adapter_outputs(source.adapter)
    else:
        config = model_config(source.model)
        names = [str(name) for _, name in sorted((config.get("id2label") or {}).items(), key=lambda pair: int(pair[0]))]
        if config.get("problem_type") == "multi_label_classification":
            warn(f"{source.model} gives several labels at once. cfbench explains its highest against its second.")
        count = len(names) or config.get("num_labels", 2)
    if count < 2:
        raise UserError(f"{source.model} has one output. Wrap it in a function that gives each label's probability.")
    return names or [f"LABEL_{number}" for number in range(count)]


def read_values(paths: Sequence[Path], texts: Sequence[str], column: str, table: TableOptions) -> dict[str, LabelValue]:
    """The column's values in rows that have a text, by their `spelling`."""
    values: dict[str, LabelValue] = {}
    seen = set()
    for path in paths:
        for place, row in read_table(path, [*texts, column], table):
            if isinstance(cell := row[column], (list, dict)):
                raise UserError(
                    f"{path}, {place}: '{column}' must hold one label. Give another --label-column, or none."
                )
            if cell not in seen and all(str(row[text] or "").strip() for text in texts):
                seen.add(cell)
                if spelled := spelling(cell):
                    values.setdefault(spelled, LabelValue(str(cell).strip(), f"{path}, {place}"))
                if len(values) > limits.LABELS:
                    raise UserError(
                        f"The column '{column}' of {path} has over {limits.LABELS:,} values, the limit for labels. "
                        "Give another --label-column, or none."
                    )
    return values


def given_matches(entries: Sequence[str], labels: Sequence[str]) -> Matches:
    matches: Matches = {}
    for entry in entries:
        value, equals, label = entry.rpartition("=")
        if not equals:
            raise UserError(f"Can't read --label-map {entry}. Write VALUE=LABEL, or VALUE= for rows without a label.")
        matches[spelling(value)] = position_of(label, labels) if label.strip() else None
    return matches


def position_of(label: str, labels: Sequence[str]) -> int:
    if (position := by_name([label], labels)[0]) is None:
        raise unknown("label", label, labels)
    return position


def match_values(values: Mapping[str, LabelValue], labels: Sequence[str], given: Matches) -> Matches | None:
    """By name, or by number. None where only the model's predictions can tell.

    Two different values share a label only where `given` says so.
    """
    matches = _match_each(values, labels, given)
    first_of: dict[int, str] = {}
    for value, position in (matches or {}).items():
        if position is None or value in given:
            continue
        if (first := first_of.setdefault(position, value)).replace("_", " ") != value.replace("_", " "):
            one, other, label = values[first].text, values[value].text, labels[position]
            raise UserError(
                f"{values[value].place}: {one!r} and {other!r} would both be read as the label {label!r}. Say what "
                f"each means, as in --label-map '{one}={label},{other}={label}' if they are the same."
            )
    return matches


def _match_each(values: Mapping[str, LabelValue], labels: Sequence[str], given: Matches) -> Matches | None:
    named = dict(zip(values, by_name(list(values), labels), strict=True))
    matches: Matches = {value: None for value in values if value in NO_LABEL and named[value] is None}
    numbered = _by_number([value for value in values if value not in matches], labels)
    matches |= {value: position for value, position in named.items() if position is not None} | given
    if not (left := [value for value in values if value not in matches]):
        return matches
    # Names go before positions. The exception is a scale that is counted from another start, such as 0 to 4 beside
    # '1 star' to '5 stars'.
    overrides_a_name = any(named[value] not in (None, position) for value, position in (numbered or {}).items())
    if numbered and not given and (not overrides_a_name or _is_rising_scale(labels)):
        is_short = len(set(numbered.values()) - {None}) in range(2, len(labels)) and not all(map(says_nothing, labels))
        return None if is_short else matches | numbered
    is_untouched = all(position is None for position in matches.values())
    if is_untouched and not given and len(left) <= len(labels):
        return None
    if is_untouched and (numbered := _by_number(left, labels)):
        return matches | numbered
    odd = next((value for value in left if not (is_untouched and _by_number([value], labels))), left[0])
    raise UserError(
        f"{values[odd].place}: the label {values[odd].text!r} is none of the model's ({', '.join(labels[:20])}). "
        f"Correct it, or say what each value means, as in --label-map '{values[odd].text}={labels[0]}' (with nothing "
        "after = for no label), or give --label-column none."
    )


def _is_rising_scale(labels: Sequence[str]) -> bool:
    numbers = [int(found[0]) for label in labels if (found := re.match(r"-?\d{1,9}", spelling(label)))]
    return len(numbers) == len(labels) and numbers == sorted(numbers)


def _by_number(values: Sequence[str], labels: Sequence[str]) -> Matches | None:
    if not values:
        return None
    count, truths = len(labels), [(_TRUTHS | {"0": 0, "1": 1}).get(spelling(label)) for label in labels]
    if count == 2 and set(values) <= _TRUTHS.keys() | ({"0", "1"} if truths == [1, 0] else set()):
        return {value: (int(_TRUTHS.get(value, value)) + (truths == [1, 0])) % 2 for value in values}
    numbers = {}
    for value in values:
        if not (number := re.fullmatch(r"(?:label_)?(-?\d{1,9})", value)):
            return None
        numbers[value] = int(number[1])
    ascending = sorted(set(numbers.values()))
    if ascending[0] >= 0 and ascending[-1] < count:
        return dict(numbers)
    if len(ascending) == count:  # from 1, or -1 and 1, or 0 and 4
        return {value: ascending.index(number) for value, number in numbers.items()}
    if ascending == [-1] or (count > 2 and ascending == list(range(-1, count))):  # the hub's mark for no label
        return {value: number if number >= 0 else None for value, number in numbers.items()}
    return None
