"""Writing a report as files: Markdown, LaTeX, CSV, JSON and figures."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cfbench.core.console import printable
from cfbench.core.files import file_name, write_own_files
from cfbench.reports.latex import latex_report, latex_table
from cfbench.reports.markdown import markdown_report
from cfbench.reports.sections import Section, board_name, of_setup
from cfbench.results.boards import Board
from cfbench.results.schema import Finding, Findings

FORMAT_VERSION = 1
FORMULA_STARTS = ("=", "+", "-", "@")
FORMATS = ("md", "latex", "csv", "json")


def json_report(findings: Findings) -> str:
    return json.dumps({"report_format_version": FORMAT_VERSION, **findings}, indent=2, allow_nan=False) + "\n"


def csv_table(rows: list[Finding]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _as_text(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """Make a string safe for a CSV cell. A leading quote stops a spreadsheet from running it as a formula."""
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.lstrip().startswith(FORMULA_STARTS) else printable(value)


def text_files(sections: Sequence[Section], findings: Findings, form: str) -> Iterator[tuple[str, str]]:
    """Yield the name and content of each file of one format."""
    if form == "md":
        yield "report.md", markdown_report(sections)
    elif form == "json":
        yield "report.json", json_report(findings)
    elif form == "csv":
        yield from ((f"csv/{name}.csv", csv_table(rows)) for name, rows in findings.items() if rows)
    else:
        yield "report.tex", latex_report(sections)
        for section in sections:
            for table in section.tables:
                name = file_name(table.title.lower().replace("'", ""))
                yield f"latex/{section.name}-{name}.tex", latex_table(table, f"{section.title}. {section.caption}")


def write_report(
    output: Path, boards: Sequence[Board], sections: Sequence[Section], findings: Findings, formats: Sequence[str]
) -> list[Path]:
    """Write the chosen formats and all figures into `output`, and return the files' paths."""
    from cfbench.reports.figures import figure_files, method_styles

    files = {name: text.encode() for form in formats for name, text in text_files(sections, findings, form)}
    styles = method_styles(findings)
    for board in boards:
        drawn = figure_files(of_setup(findings, board.id), styles)
        files |= {f"figures/{board_name(board)}-{name}": content for name, content in drawn.items()}
    folders = {"figures", *formats}  # an earlier report's files in these are removed, or they would look current
    return write_own_files(output, files, "report", lambda name: Path(name).parent.as_posix() in folders)
