"""Rendering tables as booktabs LaTeX. The output is plain ASCII, so pdflatex compiles it whatever a name contains."""

import unicodedata
from collections.abc import Sequence

from cfbench.reports.cells import Cell, Table
from cfbench.reports.sections import Section, report_legend

ROWS_PER_PAGE = 50
PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs}
\usepackage{graphicx}
\begin{document}"""
_ESCAPES = {character: f"\\{character}" for character in "&%#{}"} | {
    "_": r"\_",
    "$": r"{\char36}",  # \$ and the text commands for such signs need fonts that a small installation lacks
    "\\": r"$\backslash$",
    "~": r"\~{}",
    "^": r"\^{}",
    '"': "''",
    "`": r"\`{}",
    "[": "{[}",  # a bare [ after a line break would be read as its optional argument
    "*": "$^*$",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "-": "-{}",  # two bare hyphens would become a dash
    "–": "--",
    "·": r"$\cdot$",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "ρ": r"$\rho$",
    "σ": r"$\sigma$",
    "ß": r"{\ss}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def latex_text(text: str) -> str:
    return "".join(map(_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def latex_table(table: Table, about: str) -> str:
    """Render a table as one float for each page of rows. The document needs booktabs and graphicx."""
    caption = latex_text(" ".join([f"{table.title}: {about}", *table.warnings, *table.notes]))
    if not table.rows:
        return f"{caption}\n"
    columns = "l" * table.name_columns + "r" * (len(table.header) - table.name_columns)
    floats = []
    for start in range(0, len(table.rows), ROWS_PER_PAGE):
        lines = [
            r"\begin{table}[htbp]",
            r"\centering\small",
            rf"\caption{{{latex_text(table.title) + ', continued.' if start else caption}}}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            " & ".join(map(latex_text, table.header)) + r" \\",
            *_body(table, start),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
        floats.append("\n".join(lines))
    return "\n\n".join(floats) + "\n"


def latex_report(sections: Sequence[Section]) -> str:
    parts = [PREAMBLE, r"\section*{cfbench report}", latex_text(report_legend(sections))]
    for section in sections:
        parts += [rf"\section*{{{latex_text(section.title)}}}", latex_text(section.caption)]
        parts += [latex_table(table, f"{section.title}.") for table in section.tables]
        parts.append(r"\clearpage")
    return "\n\n".join([*parts, r"\end{document}"]) + "\n"


def _body(table: Table, start: int) -> list[str]:
    lines = []
    for i, row in enumerate(table.rows[start : start + ROWS_PER_PAGE]):
        if i == 0:  # repeat the group's name at the top of each page
            row = [next((earlier[0] for earlier in table.rows[start::-1] if earlier[0].text), row[0]), *row[1:]]
        if i == 0 or (table.name_columns > 1 and row[0].text):
            lines.append(r"\midrule")
        lines.append(" & ".join(_cell(cell, j >= table.name_columns) for j, cell in enumerate(row)) + r" \\")
    return lines


def _cell(cell: Cell, is_figure: bool) -> str:
    text, detail = (latex_text(part) for part in (cell.text, cell.detail))
    if is_figure:
        text, detail = (part.replace("-{}", "$-$") for part in (text, detail))
    return (rf"\textbf{{{text}}}" if cell.best else text) + (rf" {{\scriptsize {detail}}}" if detail else "")


def _character(character: str) -> str:
    """Return a character as LaTeX, or its code point in brackets if plain LaTeX can't show it."""
    if character in _ESCAPES or " " <= character <= "~":
        return _ESCAPES.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and parts[1:] in _ACCENTS:
        return rf"\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return f"{{[}}U+{ord(character):04X}]"
