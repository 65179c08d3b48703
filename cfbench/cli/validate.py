"""cfbench validate"""

from pathlib import Path

import click

from cfbench.checking.files import check_path
from cfbench.cli import options
from cfbench.config.choices import parse_choices
from cfbench.console import printable


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--method", "methods", multiple=True, help="Only these of a file's methods, with any options they need.")
@options.include_path
def validate(paths: tuple[Path, ...], methods: tuple[str, ...], include_paths: tuple[Path, ...]) -> None:
    """Check method files (on tiny models), task and profile files, files of scores, and results."""
    for path in paths:
        for line in check_path(path, parse_choices(methods), include_paths):
            click.echo(printable(line))
