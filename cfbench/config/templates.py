"""Prompt templates. Jinja sees only markers in place of the fields, so a text is never read as a template."""

import re
from collections.abc import Iterable
from functools import lru_cache

from jinja2 import StrictUndefined, TemplateError, meta
from jinja2.sandbox import SandboxedEnvironment

# Private-use characters around the field's name. The mixed case shows up a filter that would change the text.
_MARKER = re.compile("\ue000Field (\\w+)\ue001")
_environment = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
# A task's variants share their templates, and compiling one is most of the time that loading a task takes.
_compiled = lru_cache(_environment.from_string)


def marker(field: str) -> str:
    return f"\ue000Field {field}\ue001"


@lru_cache
def variables(template: str) -> tuple[str, ...]:
    """The names that a template uses, in order of appearance."""
    try:
        return tuple(sorted(meta.find_undeclared_variables(_environment.parse(template)), key=template.find))
    except TemplateError as error:
        raise ValueError(f"{template!r} is not a valid template ({error.message})") from error


def with_markers(template: str, columns: dict[str, str]) -> str:
    """Render the template with a marker for each field, which it may call by its own or its column's name."""
    names = {name: marker(field) for field, column in columns.items() for name in (column, field)}
    try:
        marked = _compiled(template).render(names)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"{template!r} can't be filled ({error}); its fields are {_listed(columns)}") from error
    if sorted(split_at_markers(marked)[1::2]) != sorted(columns):
        raise ValueError(f"{template!r} must hold {_listed(columns)} exactly once, without filters")
    return marked


def split_at_markers(marked: str) -> list[str]:
    """[words, field name, words, ..., words]"""
    return _MARKER.split(marked)


def _listed(fields: Iterable[str]) -> str:
    return " and ".join(f"{{{{{field}}}}}" for field in fields)
