"""A report's files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cfbench.analysis.boards import Board
from cfbench.analysis.rows import Findings
from cfbench.reports.data import csv_table, json_report
from cfbench.reports.latex import latex_report, latex_table
from cfbench.reports.markdown import markdown_report
from cfbench.reports.sections import Section, board_name, of_setup
from cfbench.reports.writing import write_own_files
from cfbench.storage import file_name

FORMATS = ("md", "latex", "csv", "json")


def text_files(sections: Sequence[Section], findings: Findings, form: str) -> Iterator[tuple[str, str]]:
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
    from cfbench.reports.figures import figure_files, method_styles

    files = {name: text.encode() for form in formats for name, text in text_files(sections, findings, form)}
    styles = method_styles(findings)
    for board in boards:
        drawn = figure_files(of_setup(findings, board.id), styles)
        files |= {f"figures/{board_name(board)}-{name}": content for name, content in drawn.items()}
    folders = {"figures", *formats}  # where an earlier report's leftovers would pass for this one's
    return write_own_files(output, files, "report", lambda name: Path(name).parent.as_posix() in folders)
