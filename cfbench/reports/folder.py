"""Writing a report's files into a folder, without touching anybody else's."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from cfbench.analysis.boards import Board
from cfbench.analysis.rows import Findings
from cfbench.errors import UserError
from cfbench.reports.data import csv_table, json_report
from cfbench.reports.latex import latex_report, latex_table
from cfbench.reports.markdown import markdown_report
from cfbench.reports.sections import Section, board_name, of_setup
from cfbench.storage import file_name, write_atomically, written_atomically

FORMATS = ("md", "latex", "csv", "json")
LISTING = ".cfbench-report"  # of the files that reports have written there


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
    with FileLock(output / f"{LISTING}.lock"):
        ours = set((output / LISTING).read_text("utf-8").splitlines()) if (output / LISTING).exists() else set()
        if foreign := [name for name in files if name not in ours and (output / name).exists()]:
            raise UserError(
                f"{output / foreign[0]} exists and is not from a report. Give another folder with --output."
            )
        folders = {"figures", *formats}  # where an earlier report's leftovers would pass for this one's
        stale = {name for name in ours - files.keys() if Path(name).parent.as_posix() in folders}
        for name in stale:
            (output / name).unlink(missing_ok=True)
        write_atomically(output / LISTING, (f"{name}\n" for name in sorted(ours - stale | files.keys())))
        for name, content in files.items():
            with written_atomically(output / name) as file:
                file.write(content)
    return [output / name for name in files]
