"""The leaderboard as a Markdown file and a plain HTML page."""

from collections.abc import Sequence
from pathlib import Path

from cfbench.analysis.boards import Board
from cfbench.errors import UserError
from cfbench.reports import tables
from cfbench.reports.templating import environment
from cfbench.storage import ensure_writable, write_atomically

PAGES = {"index.html": "leaderboard.html", "README.md": "leaderboard.md"}
SIGNATURE = "<!-- Made by cfbench leaderboard. -->"


def write_leaderboard(boards: Sequence[Board], output: Path) -> list[Path]:
    ensure_writable(output, "Give another folder with --output.")
    for path in (output / page for page in PAGES):
        if path.exists() and SIGNATURE.encode() not in path.read_bytes():
            raise UserError(f"{path} exists and is not a cfbench leaderboard. Give another folder with --output.")
    sections = [(b, [tables.overview(b), tables.details(b), *tables.checks(b), tables.costs(b)]) for b in boards]
    for page, template in PAGES.items():
        text = environment().get_template(template).render(sections=sections, signature=SIGNATURE)
        write_atomically(output / page, text)
    return [output / page for page in PAGES]
