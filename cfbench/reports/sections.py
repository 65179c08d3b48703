"""A report's layout: a section for each set-up, then one for each group of seeds."""

from collections.abc import Sequence
from typing import NamedTuple

from cfbench.core.files import file_name
from cfbench.reports import analysis_tables, tables
from cfbench.reports.cells import Table
from cfbench.results.boards import Board
from cfbench.results.pairing import Unpaired
from cfbench.results.rows import Findings


class Section(NamedTuple):
    title: str
    caption: str
    tables: list[Table]
    name: str  # for files


def make_sections(boards: Sequence[Board], findings: Findings, all_pairs: bool = False) -> list[Section]:
    sections = [_board_section(board, of_setup(findings, board.id), all_pairs) for board in boards]
    for setups in dict.fromkeys(row["setup"] for row in findings["seeds"]):
        rows = of_setup(findings, setups)["seeds"]
        title, caption = f"{rows[0]['task']} · {rows[0]['predictor']}", f"Set-ups {setups.replace('+', ', ')}."
        name = file_name(f"{rows[0]['task']}-{setups[:8]}-{len(sections)}")
        sections.append(Section(title, caption, list(analysis_tables.seeds(rows)), name))
    if notes := [str(Unpaired(**row)) for row in findings["unpaired"]]:
        sections.append(Section("Runs that were not paired", " ".join(notes), [], "unpaired"))
    return sections


def of_setup(findings: Findings, setup: str) -> Findings:
    return {name: [row for row in rows if row.get("setup") == setup] for name, rows in findings.items()}


def board_name(board: Board) -> str:
    return file_name(f"{board.task}-{board.id}")


def _board_section(board: Board, own: Findings, all_pairs: bool) -> Section:
    found = [
        *[tables.overview(board)] * (len(board.rankings) > 1),
        tables.details(board),
        *analysis_tables.between_methods(own["between_methods"], all_pairs),
        *tables.checks(board),
        *analysis_tables.agreement(own["agreement"]),
        *analysis_tables.agreement_difference(own["agreement_difference"]),
        *analysis_tables.ground_truth(own["ground_truth"], own["shortcuts"]),
        *analysis_tables.validity(own["validity"]),
        tables.costs(board),
    ]
    return Section(board.title, f"{board.caption}.", found, board_name(board))
