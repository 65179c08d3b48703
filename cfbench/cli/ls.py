"""cfbench ls"""

from collections.abc import Sequence
from pathlib import Path

import click

from cfbench.attribution.registry import find_methods, method_listing
from cfbench.cli import options
from cfbench.config.files import read_yaml, suite_files
from cfbench.config.profile import TOKEN_STRATEGIES, load_profile, profile_files
from cfbench.config.task import TaskIndex, load_task_file
from cfbench.core.console import printable
from cfbench.reports.cells import Cell, Table, print_table

Listing = list[list[str]]  # a header, then rows
EDITOR_KINDS = {
    "causal": "A fine-tuned causal model writes the text again",
    "cmlm": "A fine-tuned masked model fills the masks",
    "prompted": "An untrained masked model fills the masks after a cue",
}


def _tasks(include_paths: Sequence[Path]) -> Listing:
    index = TaskIndex(include_paths)
    rows = [[name, load_task_file(path).description] for name, path in sorted(index.files.items())]
    rows += [[name, f"Group: {', '.join(members)}"] for name, members in sorted(index.groups.items())]
    return [["task", "description"], *rows]


def _methods(include_paths: Sequence[Path]) -> Listing:
    return method_listing(find_methods(include_paths))


def _strategies(include_paths: Sequence[Path]) -> Listing:
    editors: dict[tuple[str, str], list[str]] = {}
    for profile in sorted(profile_files(include_paths), reverse=True):
        for name, spec in load_profile(profile, None, include_paths).editors.items():
            editors.setdefault((name, f"{EDITOR_KINDS[spec.kind]} ({spec.model})."), []).insert(0, profile)
    rows = [[*editor, ", ".join(profiles)] for editor, profiles in editors.items()]
    return [["strategy", "description", "profiles"], *rows, *([*entry, "all"] for entry in TOKEN_STRATEGIES.items())]


def _profiles(include_paths: Sequence[Path]) -> Listing:
    profiles = [load_profile(name, None, include_paths) for name in sorted(profile_files(include_paths))]
    return [["profile", "description", "examples"], *([p.profile, p.description, str(p.limit)] for p in profiles)]


def _suites(_include_paths: Sequence[Path]) -> Listing:
    rows = [
        [name, own["description"], ", ".join(f"{run['task']}/{run['profile']}" for run in own["runs"])]
        for name, own in ((name, read_yaml(path)) for name, path in suite_files().items())
    ]
    return [["suite", "description", "runs"], *rows]


LISTINGS = {"tasks": _tasks, "methods": _methods, "strategies": _strategies, "profiles": _profiles, "suites": _suites}


@click.command()
@click.argument("what", type=click.Choice(list(LISTINGS)), required=False)
@click.option("--markdown", is_flag=True, help="Print the rows as the docs have them.")
@options.include_path
def ls(what: str | None, markdown: bool, include_paths: tuple[Path, ...]) -> None:
    """List the tasks, methods, strategies, profiles or suites."""
    for name in [what] if what else LISTINGS:
        header, *rows = LISTINGS[name](include_paths)
        if markdown:
            click.echo("".join(printable(f"| `{first}` | {' | '.join(rest)} |\n") for first, *rest in rows))
            continue
        print_table(Table(name, header, [[Cell(text) for text in row] for row in rows], name_columns=len(header)))
