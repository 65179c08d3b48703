"""From what a row says to a position in the task's labels."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from cfbench.config.task import Task
from cfbench.core.errors import UserError

# After a name, these reverse its meaning: 'spam-free' and 'harmless' are not long forms of 'spam' and 'harm'.
_NEGATIONS = {"free", "less", "not", "no", "non", "none", "absent", "false"}


def spelling(value: Any) -> str:
    """The same for 1, 1.0, '1,0' and ' 1 ', and for a word in any case."""
    text = "" if value is None else " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    return number[1] if (number := re.fullmatch(r"\+?(-?\d+)(?:[.,]0+)?", text.replace("\u2212", "-"))) else text


def by_name(values: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """For each value, the one name that it spells in full or else in short, as `neg` does `negative`."""
    known = [spelling(name).replace("_", " ") for name in names]
    found = []
    for value in (spelling(value).replace("_", " ") for value in values):
        alike = [i for i, name in enumerate(known) if name == value] or [
            i for i, name in enumerate(known) if _is_short_for(value, name) or _is_short_for(name, value)
        ]
        found.append(alike[0] if len(alike) == 1 else None)
    return found


def _is_short_for(short: str, whole: str) -> bool:
    """Letters may end within a word. A number may not: 1 stands for '1 star', and not for 10."""
    rest = whole.removeprefix(short)
    if _NEGATIONS.intersection(re.findall(r"\w+", rest)):
        return False
    return bool(short) and whole.startswith(short) and (short[-1].isalpha() and len(short) > 2 or rest.startswith(" "))


def read_label(task: Task, value: Any) -> int | None:
    """None where the row has no label."""
    spelled, names = spelling(value), list(map(spelling, task.labels))
    if not spelled or spelled in map(spelling, task.unlabelled):
        return None
    values = [(spelling(other), task.labels.index(label)) for label, own in task.label_values.items() for other in own]
    for form in (str, _words):
        for other, position in [*values, *zip(names, range(len(names)), strict=True)]:
            if form(other) == form(spelled) and (form is str or (task.label_values and _words(spelled))):
                return position
    if spelled == "-1" and task.table and not task.label_values:
        # On the hub it means no label. In a table it is as likely the first of -1, 0, 1, which aren't positions.
        raise UserError(
            f"The label -1 could be a class or a missing label. Write the labels as {', '.join(task.labels)}, "
            "and leave a missing one empty."
        )
    if spelled == "-1":
        return None
    if task.label_values:
        known = ", ".join(other for others in task.label_values.values() for other in others)
        raise UserError(f"The label {value!r} is none of: {known}. Correct the row or 'label_values'.")
    if spelled.isdecimal() and len(spelled) < 9 and int(spelled) < len(names) and not any(map(str.isdecimal, names)):
        return int(spelled)
    raise UserError(
        f"The label {value!r} is neither one of {', '.join(task.labels)} nor a position in that list, counted from 0. "
        "Correct the row or 'doc_to_choice'."
    )


def _words(spelled: str) -> tuple[str, ...]:
    """'2 - žalitev' and '2. Žalitev' are the same. '-1' and '1' are not, nor 'A+' and 'A-', nor '<5' and '>5'."""
    return tuple(re.findall(r"^-?\w+|\w+|[+#<>=≤≥*]|(?<=\w)-+$", spelled))
