"""cfbench leaderboard"""

import gc
from pathlib import Path

import click

from cfbench.cli import options
from cfbench.console import note
from cfbench.results.skimming import skim_results
from cfbench.site.building import write_site
from cfbench.site.contents import make_groups
from cfbench.site.text import update_readme
from cfbench.submissions.marks import read_marks


@click.command()
@click.argument("results", nargs=-1, type=click.Path(path_type=Path))
@click.option("--output", type=options.OUTPUT, default="site", show_default=True, help="Where the pages go.")
@click.option(
    "--readme",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Also put the first overall table into this file, between its <!-- leaderboard --> marks.",
)
def leaderboard(results: tuple[Path, ...], output: Path, readme: Path | None) -> None:
    """Turn RESULTS (folders or summary files; by default ./results) into a static site, with Markdown beside it."""
    # All that is read stays until the end, and looking through it for garbage takes a tenth of a large board's time.
    gc.disable()
    click.get_current_context().call_on_close(gc.enable)
    paths = results or [Path("results")]
    groups, marks = make_groups(skim_results(paths)), read_marks(paths)
    write_site(groups, marks, output)
    if readme:
        update_readme(readme, groups[0], marks)
    note(f"Wrote {output / 'index.html'} and {output / 'README.md'}")
