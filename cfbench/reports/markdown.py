"""Rendering tables as Markdown. Every string is escaped, so that none is read as markup."""

import re
from collections.abc import Sequence
from functools import lru_cache

from cfbench.core.console import printable
from cfbench.reports.cells import Cell, Table
from cfbench.reports.sections import Section, report_legend

# An underscore inside a word, as in ag_news, needs no escaping.
_SYNTAX = re.compile(r"[\\`*\[\]|#~$!]|(?<![^\W_])_|_(?![^\W_])")


@lru_cache(maxsize=4096)
def markdown_text(text: str) -> str:
    escaped = _SYNTAX.sub(r"\\\g<0>", " ".join(printable(text).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_table(table: Table) -> str:
    body = [markdown_rows(table)] if table.rows else []
    warnings = [f"**{markdown_text(warning)}**" for warning in table.warnings]
    return "\n\n".join([f"### {markdown_text(table.title)}", *body, *warnings, *map(markdown_text, table.notes)])


def markdown_rows(table: Table) -> str:
    rule = ["---" if i < table.name_columns else "---:" for i in range(len(table.header))]
    lines = [map(markdown_text, table.header), rule, *(map(_cell, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_report(sections: Sequence[Section]) -> str:
    parts = ["# cfbench report", markdown_text(report_legend(sections))]
    for section in sections:
        parts += [f"## {markdown_text(section.title)}", markdown_text(section.caption)]
        parts += map(markdown_table, section.tables)
    return "\n\n".join(parts) + "\n"


def _cell(cell: Cell) -> str:
    """Render a cell. Its detail is not escaped, because it only ever holds what cfbench itself wrote."""
    text = markdown_text(cell.text)
    return f"{f'**{text}**' if cell.best else text} {cell.detail}".rstrip()
