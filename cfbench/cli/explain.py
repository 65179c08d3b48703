"""cfbench explain"""

from typing import Any

import click

from cfbench.cli import options
from cfbench.cli.spellings import read_settings
from cfbench.console import stdout
from cfbench.explaining import explained
from cfbench.reports.terminal import print_explanation
from cfbench.results.saving import record_json


@click.command()
@options.task_if_any
@click.option("--text", "texts", multiple=True, required=True, help="The text. Give it twice for a pair.")
@click.option("--json", "as_json", is_flag=True, help="Print a samples row for each method instead.")
@options.attribution
@options.search
def explain(task_name: str | None, texts: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Show one text's attributions (by default gradnorm2's), and the edits that test them."""
    for method, record in explained(task_name, texts, read_settings(chosen)):
        if as_json:
            click.echo(record_json(record))
        else:
            stdout.print()
            print_explanation(method, record)
