"""The entry point of the `cfbench` command: it finds the subcommand and turns errors into messages and exit codes.

This module imports no heavy library, not even NumPy or pydantic, so that `cfbench --help` answers at once.
"""

import importlib
import io
import sys
from typing import Any

import click

from cfbench import __version__
from cfbench.core.console import complain
from cfbench.core.errors import Stopped, UserError, brief, causes, is_full_disk
from cfbench.core.inputs import one_version_of_each_file
from cfbench.core.memory import reuse_freed_memory

# For each command, the module of this package that defines it under the same name, and its line in `cfbench --help`.
# A module is imported only when one of its commands is called.
COMMANDS = {
    "evaluate": ("evaluate", "Score attribution methods on a task or on your own data."),
    "explain": ("explain", "Explain one text, or every row of a table into a file."),
    "export": ("evaluate", "Write the sampled examples for another tool to score."),
    "detect": ("evaluate", "Measure how easily perturbed texts are told from real ones."),
    "train": ("train", "Train an editor or a predictor."),
    "report": ("reports", "Rank and compare results; write tables and figures."),
    "compare": ("reports", "Test whether one method is better than another."),
    "leaderboard": ("reports", "Build a leaderboard site from results."),
    "new": ("contributing", "Create a working method or task file to start from."),
    "validate": ("contributing", "Check method, task, profile, score and result files."),
    "submit": ("contributing", "Add your results to the leaderboard, for a pull request."),
    "review": ("contributing", "Run the leaderboard's pull request checks on a checkout."),
    "rescore": ("contributing", "Score a leaderboard's attributions under changed edits."),
    "ls": ("installation", "List the tasks, methods, strategies, profiles or suites."),
    "cache": ("installation", "Show or clear the cached work and trained models."),
    "completion": ("installation", "Print a tab completion script for your shell."),
}
HOW_TO_RESUME = "Finished work is kept; run the same command again to continue."


class LazyGroup(click.Group):
    """A command group that imports each command on first use, and reports expected errors without a traceback."""

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        module, _ = COMMANDS[name]
        return getattr(importlib.import_module(f"cfbench.cli.{module}"), name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command. The exit status is 2 for wrong input, and 1 for a run that had to stop."""
        try:
            with one_version_of_each_file():
                return super().invoke(ctx)
        except KeyboardInterrupt as interruption:
            complain(" ".join(["Interrupted.", *getattr(interruption, "__notes__", ()), HOW_TO_RESUME]))
        except Exception as error:
            if is_full_disk(error):
                complain(
                    f"The disk is full ({brief(causes(error)[-1])}). Free some space; "
                    f"'cfbench cache' shows how much the cache uses. {HOW_TO_RESUME}"
                )
            elif isinstance(error, Stopped):
                complain(f"{error} {HOW_TO_RESUME}")
            elif isinstance(error, UserError):
                complain(str(error))
                ctx.exit(2)
            else:
                raise
        return ctx.exit(1)


@click.group(
    cls=LazyGroup,
    commands=[click.Command(name) for name in COMMANDS],  # placeholders, so that click knows the names
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__)
def main() -> None:
    """Rank attribution methods by how far a model's decision moves when the words that they point to are rewritten.

    Run 'cfbench COMMAND --help' for a command's options.

    \b
    Example:
      cfbench evaluate --task demo --profile quick --method attnlrp,erasure
    """
    reuse_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the terminal's encoding lacks must not stop a finished run from printing its table.
        sys.stdout.reconfigure(errors="replace")
