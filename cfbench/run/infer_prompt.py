"""A causal model's prompt, as a user writes it on the command line, in the terms of a task file."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from cfbench.core.errors import UserError
from cfbench.data.headers import folded

# {name} or {{name}}. After a backslash, the braces are text.
_PLACE = re.compile(r"\\\{(?P<literal>[^{}\n]*?)\\?\}|\{\{(?P<double>[^{}\n]*)\}\}|\{(?P<single>[^{}\n]*)\}")
_JINJA_WORDS = {"true", "false", "none", "not", "self"}


def places_in(prompt: str | None) -> list[str]:
    """What stands in braces, in order and without repeats."""
    matches = _PLACE.finditer((prompt or "").replace("\\n", "\n"))
    return list(dict.fromkeys(_name(match) for match in matches if match["literal"] is None))


def is_name(place: str) -> bool:
    """Whether braces around this are surely a placeholder. Those of JSON or of a list, such as {yes, no}, are not."""
    return bool(re.fullmatch(r"(\w[\w .-]*)?", place))


def fixed_fields(prompt: str | None, fields: Mapping[str, str], columns: Sequence[str]) -> dict[str, str]:
    """A name for each of the table's `columns` that the prompt holds besides its editable `fields`."""
    places, texts = places_in(prompt), _text_names(prompt, fields)
    taken, fixed = {*fields, *fields.values(), *_JINJA_WORDS}, dict[str, str]()
    for place in places:
        if folded(place) in texts:
            continue
        alike = [column for column in columns if column and folded(column) == folded(place)]
        if len(alike) > 1 and place not in alike:
            raise UserError(
                f"{{{place}}} in --prompt could be the column {alike[0]!r} or {alike[1]!r}. Spell it as one."
            )
        if alike and (column := place if place in alike else alike[0]) not in fixed.values():
            name = re.sub(r"[^a-z0-9]+", "_", folded(column)).strip("_")
            name = name if name[:1].isalpha() else f"column_{columns.index(column) + 1}"
            while name in taken or name in fixed:
                name += "_"
            fixed[name] = column
        elif not alike and is_name(place):
            known = f"The columns are {', '.join(filter(None, columns))}." if columns else "Give a --text for each."
            raise UserError(
                f"The placeholder {{{place}}} in --prompt names no column. {known} "
                f"To send the braces as text, write \\{{{place}}}."
            )
    return fixed


def prompt_keys(
    prompt: str | None, fields: Mapping[str, str], labels: Sequence[str], fixed: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """`doc_to_text` and `chat`. `fields` has each field's column, and a prompt may call it by either name."""
    if prompt is None:
        asked = _literal(
            f"Which fits the text below: {', '.join(labels[:-1])} or {labels[-1]}? Answer with one word.\n"
        )
        template = asked + "".join(f"{field.capitalize()}: {{{{{field}}}}}\n" for field in fields) + "Answer:"
    else:
        template = _template(prompt.replace("\\n", "\n"), fields, fixed or {})
    # A last line without a text, such as "Answer:", is how the assistant's answer begins.
    question, _, last = template.rpartition("\n")
    if "{" in last or last.rstrip().endswith(("?", ".")):
        question, last = template, ""
    return {"doc_to_text": template, "chat": {"user": question.rstrip(), "answer": last}}


def _name(match: re.Match[str]) -> str:
    return (match["double"] or match["single"] or "").strip()


def _text_names(prompt: str | None, fields: Mapping[str, str]) -> dict[str, str]:
    """The editable field that each name stands for.

    Where the prompt calls a field by its column, the field's own name (such as `text`) is free to mean another column.
    """
    places = set(map(folded, places_in(prompt)))
    names = {folded(column): field for field, column in fields.items()}
    names |= {folded(field): field for field, column in fields.items() if folded(column) not in places}
    return names | ({"": next(iter(fields))} if len(fields) == 1 else {})


def _template(prompt: str, fields: Mapping[str, str], fixed: Mapping[str, str]) -> str:
    names = {folded(column): name for name, column in fixed.items()} | _text_names(prompt, fields)
    exact = {column: name for name, column in fixed.items()}
    parts, used, reached = list[str](), list[str](), 0
    for match in _PLACE.finditer(prompt):
        if match["literal"] is not None:
            piece = _literal(f"{{{match['literal']}}}")
        elif field := exact.get(_name(match)) or names.get(folded(_name(match))):
            piece = f"{{{{{field}}}}}"
            used += [field] if field in fields else []
        else:
            continue
        parts += [_literal(prompt[reached : match.start()]), piece]
        reached = match.end()
    if sorted(used) != sorted(fields):
        wanted = " and ".join(f"{{{field}}}" for field in fields)
        raise UserError(
            f"--prompt must hold {wanted} exactly once, and stop just before the label. "
            "--text-column says which columns are the texts to explain."
        )
    return "".join(parts) + _literal(prompt[reached:])


def _literal(text: str) -> str:
    return text.replace("{", '{{ "{" }}')
