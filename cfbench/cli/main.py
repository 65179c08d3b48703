"""The `cfbench` command."""

import io
import sys
from typing import Any

import click

from cfbench import __version__
from cfbench.cli.cache import cache
from cfbench.cli.evaluate import evaluate
from cfbench.cli.explain import explain
from cfbench.cli.leaderboard import leaderboard
from cfbench.cli.ls import ls
from cfbench.cli.train import train
from cfbench.console import complain
from cfbench.errors import Stopped, UserError, brief, causes, is_full_disk
from cfbench.models.allocator import reuse_freed_memory

RESUMING = "Finished work is kept, and the same command carries on."


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            complain(f"Interrupted. {RESUMING}")
        except Exception as error:
            if is_full_disk(error):
                complain(
                    f"The disk is full ({brief(causes(error)[-1])}). Make room; "
                    f"'cfbench cache' shows what it holds. {RESUMING}"
                )
            elif isinstance(error, Stopped):
                complain(f"{error} {RESUMING}")
            elif isinstance(error, UserError):
                complain(str(error))
                ctx.exit(2)
            else:
                raise
        return ctx.exit(1)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Rank attribution methods by how few words an editor must rewrite to flip a prediction."""
    reuse_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a narrow locale must not cost a finished run its table


for command in (evaluate, explain, train, leaderboard, ls, cache):
    main.add_command(command)
