"""A table as plain cells, and printing one. Every string goes in as `Text`, so none is read as markup."""

from dataclasses import dataclass
from typing import NamedTuple

from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from cfbench.console import printable, stdout


class Cell(NamedTuple):
    text: str
    detail: str = ""  # shown fainter
    best: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]
    name_columns: int = 1  # these come first and align left; figures align right


def print_table(table: Table) -> None:
    shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for i, name in enumerate(table.header):
        shown.add_column(Text(printable(name)), justify="left" if i < table.name_columns else "right", overflow="fold")
    for row in table.rows:
        shown.add_row(*map(_cell, row))
    stdout.print(shown)


def _cell(cell: Cell) -> Text:
    text = Text(printable(cell.text), style="bold" if cell.best else "")
    return text.append(f" {cell.detail}", style="dim") if cell.detail else text
