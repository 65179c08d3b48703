"""cfbench review"""

from pathlib import Path

import click

from cfbench.cli import options
from cfbench.errors import UserError
from cfbench.reports.markdown import markdown_text
from cfbench.settings import Settings
from cfbench.submissions import reviewing


@click.command()
@click.argument("change", type=options.FOLDER)
@click.option("--base", type=options.FOLDER, required=True, help="A checkout of the branch that it is to join.")
@options.suite("submission")
def review(change: Path, base: Path, suite: str) -> None:
    """Check the checkout CHANGE as a pull request is checked, and print the outcome as Markdown.

    This runs the code of its new methods.
    """
    try:
        for paragraph in reviewing.review(change, base, suite, Settings()):
            click.echo(f"{paragraph}\n")
    except UserError as error:
        click.echo(f"**Refused.** {markdown_text(str(error))}")
        raise
