"""The `cfbench` command."""

import ctypes
import importlib
import io
import os
import platform
import sys
from typing import Any

import click

from cfbench import __version__
from cfbench.core.console import complain
from cfbench.core.errors import Stopped, UserError, brief, causes, is_full_disk

# Each is the function of that name in the file of that name, which is imported only when the command is called.
COMMANDS = {
    "evaluate": "Score attribution methods on tasks, and write the results.",
    "report": "Rank, test and check results; write tables and figures for a paper.",
    "explain": "Show one text's attributions, and the edits that test them.",
    "export": "Write the sample for a tool that scores it elsewhere.",
    "new": "Write a working method or task file to start from.",
    "validate": "Check method, task, score and result files.",
    "detect": "Measure how easily perturbed texts are told from real ones.",
    "train": "Train an editor or a predictor.",
    "leaderboard": "Turn results into a Markdown and an HTML leaderboard.",
    "submit": "Put a suite's results on the board, for a pull request.",
    "review": "Check a checkout as a pull request is checked.",
    "ls": "List the tasks, methods, strategies, profiles or suites.",
    "cache": "Show the stored work and trained models, or clear them.",
    "completion": "Print the script that completes names in a shell.",
}
SHARED_MODULES = {"explain": "evaluate", "export": "evaluate", "submit": "leaderboard", "review": "leaderboard"}
RESUMING = "Finished work is kept, and the same command carries on."
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameter numbers


class Commands(click.Group):
    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        module = f"cfbench.cli.{SHARED_MODULES.get(name, name)}"
        return getattr(importlib.import_module(module), name) if name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interruption:
            complain(" ".join(["Interrupted.", *getattr(interruption, "__notes__", ()), RESUMING]))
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


@click.group(
    cls=Commands,
    commands=[click.Command(name) for name in COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__)
def main() -> None:
    """Rank attribution methods by how few words an editor must rewrite to flip a prediction."""
    reuse_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a narrow locale must not cost a finished run its table


def reuse_freed_memory() -> None:
    """By default glibc unmaps a freed tensor, and the next one of its size is faulted in again page by page.

    This changes the whole process, so only the command line calls it, before torch is imported.
    """
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_TRIM_THRESHOLD, 256 * 2**20)
