"""From what a row says to a position in the task's labels."""

import re
import unicodedata
from functools import lru_cache
from typing import Any

from cfbench.config.task import Task
from cfbench.errors import UserError


def read_label(task: Task, value: Any) -> int | None:
    """None where the row has no label."""
    spelled = "" if value is None else str(value).strip().casefold()
    names = [label.casefold() for label in task.labels]
    if spelled in names:
        return names.index(spelled)
    number = spelled.removesuffix(".0")
    for position, label in enumerate(task.labels):
        if any(_words(other) == _words(number) for other in task.label_values.get(label, ())):
            return position
    if number == "-1" and task.table and not task.label_values:
        # On the hub it means no label. In a table it is as likely the first of -1, 0, 1, which aren't positions.
        raise UserError(
            f"The label -1 could be a class or a missing label. Write the labels as {', '.join(task.labels)}, "
            "and leave a missing one empty."
        )
    if number in ("", "-1"):
        return None
    if task.label_values:
        known = ", ".join(other for others in task.label_values.values() for other in others)
        raise UserError(f"The label {value!r} is none of: {known}. Correct the row or 'label_values'.")
    if number.isdecimal() and int(number) < len(names) and not any(name.isdecimal() for name in names):
        return int(number)
    raise UserError(
        f"The label {value!r} is neither one of {', '.join(task.labels)} nor a position in that list, counted from 0. "
        "Correct the row or 'doc_to_choice'."
    )


@lru_cache(maxsize=1024)
def _words(spelled: str) -> tuple[str, ...]:
    """'2 - žalitev' and '2. Žalitev' are the same; '-1' and '1' are not."""
    return tuple(re.findall(r"^-?\w+|\w+", unicodedata.normalize("NFC", spelled).casefold()))
