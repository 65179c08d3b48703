"""The `cfbench` command."""

import io
import sys
from typing import Any

import click

from cfbench import __version__
from cfbench.cli.evaluate import evaluate
from cfbench.cli.explain import explain
from cfbench.cli.leaderboard import leaderboard
from cfbench.cli.ls import ls
from cfbench.cli.train import train
from cfbench.console import note
from cfbench.errors import UserError
from cfbench.models.allocator import reuse_freed_memory


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            note(f"Error: {error}", style="red")
            ctx.exit(2)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Rank attribution methods by how few words an editor must rewrite to flip a prediction."""
    reuse_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a narrow locale must not cost a finished run its table


for command in (evaluate, explain, train, leaderboard, ls):
    main.add_command(command)
