"""A causal model's prompt, as a user writes it on the command line, in the terms of a task file."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from cfbench.data.headers import folded
from cfbench.errors import UserError

_PLACE = re.compile(r"\{\{([^{}\n]*)\}\}|\{([^{}\n]*)\}")


def places_in(prompt: str | None) -> list[str]:
    return [(match[1] or match[2] or "").strip() for match in _PLACE.finditer(prompt or "")]


def prompt_keys(prompt: str | None, fields: Mapping[str, str], labels: Sequence[str]) -> dict[str, Any]:
    """`doc_to_text` and `chat`. `fields` has each field's column, and a prompt may call it by either name."""
    if prompt is None:
        asked = _literal(
            f"Which fits the text below: {', '.join(labels[:-1])} or {labels[-1]}? Answer with one word.\n"
        )
        template = asked + "".join(f"{field.capitalize()}: {{{{{field}}}}}\n" for field in fields) + "Answer:"
    else:
        template = _template(prompt.replace("\\n", "\n"), fields)
    # A last line without a text, such as "Answer:", is how the assistant's answer begins.
    question, _, last = template.rpartition("\n")
    if "{" in last or last.rstrip().endswith(("?", ".")):
        question, last = template, ""
    return {"doc_to_text": template, "chat": {"user": question.rstrip(), "answer": last}}


def _template(prompt: str, fields: Mapping[str, str]) -> str:
    names = {folded(name): field for field, column in fields.items() for name in (column, field)}
    names |= {"": next(iter(fields))} if len(fields) == 1 else {}
    parts, used, reached = list[str](), list[str](), 0
    for match, name in zip(_PLACE.finditer(prompt), places_in(prompt), strict=True):
        if field := names.get(folded(name)):
            parts += [_literal(prompt[reached : match.start()]), f"{{{{{field}}}}}"]
            used, reached = [*used, field], match.end()
    if sorted(used) != sorted(fields):
        wanted = " and ".join(f"{{{field}}}" for field in fields)
        raise UserError(f"--prompt must hold {wanted} exactly once, and stop just before the label.")
    return "".join(parts) + _literal(prompt[reached:])


def _literal(text: str) -> str:
    return text.replace("{", '{{ "{" }}')
