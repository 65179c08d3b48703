"""A record's texts in marked pieces: by their scores, and by what an edit changed."""

import re
from difflib import SequenceMatcher
from typing import Literal

from cfbench.results.schema import Record, Step
from cfbench.text import spans_in

Change = Literal["kept", "removed", "added", "hidden"]


def heat(record: Record) -> list[list[tuple[str, float | None]]]:
    """For each field, its pieces with their scores as shares of the largest. What lies between units has None."""
    scores = record.scores or [0.0] * len(record.units)
    largest, fields = max(map(abs, scores), default=0) or 1.0, []
    for field, text in (record.fields or {}).items():
        pieces: list[tuple[str, float | None]] = []
        reached = 0
        for unit, score in zip(record.units, scores, strict=True):
            if unit.field == field:
                pieces += [(text[reached : unit.start], None), (text[unit.start : unit.end], score / largest)]
                reached = unit.end
        fields.append([piece for piece in [*pieces, (text[reached:], None)] if piece[0]])
    return fields


def changes(record: Record, step: Step) -> list[list[tuple[str, Change]]]:
    """For each field, the edit as a diff. Where the text is the same, the selected units are `hidden`."""
    fields = []
    for field, original in (record.fields or {}).items():
        pieces: list[tuple[str, Change]] = []
        if step.fields in (None, record.fields):
            reached = 0
            for start, end in spans_in(field, [record.units[i] for i in step.selected]):
                pieces += [(original[reached:start], "kept"), (original[start:end], "hidden")]
                reached = end
            pieces.append((original[reached:], "kept"))
        else:
            old, new = (re.findall(r"\w+|\W", text) for text in (original, (step.fields or {})[field]))
            for kind, a, b, c, d in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
                before, after = "".join(old[a:b]), "".join(new[c:d])
                pieces += [(before, "kept")] if kind == "equal" else [(before, "removed"), (after, "added")]
        fields.append([piece for piece in pieces if piece[0]])
    return fields
