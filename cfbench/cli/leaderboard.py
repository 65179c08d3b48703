"""cfbench leaderboard"""

from pathlib import Path

import click

from cfbench.analysis.boards import make_boards
from cfbench.cli import options
from cfbench.console import note
from cfbench.reports.leaderboard import write_leaderboard
from cfbench.results.files import read_results


@click.command()
@click.argument("results", nargs=-1, type=click.Path(path_type=Path))
@click.option("--output", type=options.OUTPUT, default="site", show_default=True, help="Where the pages go.")
def leaderboard(results: tuple[Path, ...], output: Path) -> None:
    """Turn RESULTS (folders or summary files; by default ./results) into a Markdown and an HTML leaderboard."""
    pages = write_leaderboard(make_boards(read_results(results or [Path("results")])), output)
    note(f"Wrote {' and '.join(map(str, pages))}")
