"""cfbench cache"""

import shutil
from pathlib import Path
from typing import NamedTuple

import click
from filelock import FileLock, Timeout

from cfbench.core.cache import Cache
from cfbench.core.console import note, printable, size, stdout, warn
from cfbench.core.errors import UserError
from cfbench.core.files import cache_dir, trained_dir
from cfbench.models.files import read_manifest
from cfbench.reports.cells import Cell, Table, print_table


@click.group(invoke_without_command=True)
@click.pass_context
def cache(context: click.Context) -> None:
    """Show the stored work and trained models, or clear them."""
    if not context.invoked_subcommand:
        context.invoke(show)


@cache.command()
def show() -> None:
    """List what the cache holds."""
    total = sum(path.stat().st_size for path in cache_dir().rglob("*") if path.is_file())
    stdout.print(printable(f"{cache_dir()} holds {size(total)}."), soft_wrap=True)
    work = [[task, kind, f"{count:,}", size(used)] for task, kind, count, used in Cache().totals() if task]
    models = [[one.path.name, one.description, size(one.size)] for one in trained_models()]
    for header, rows in ((["task", "work", "entries", "size"], work), (["trained", "what it is", "size"], models)):
        if rows:
            print_table(Table(header[0], header, [[Cell(str(text)) for text in row] for row in rows], name_columns=2))


@cache.command()
@click.option("--task", help="Only this task's work.")
@click.option("--method", help="Only this method's attributions.")
@click.option("--trained", is_flag=True, help="The trained models and checkpoints too, which take longest to make.")
def clear(task: str | None, method: str | None, trained: bool) -> None:
    """Remove stored predictions, attributions, edits and verdicts. Result files stay."""
    if trained and (task or method):
        raise UserError(
            "--trained removes every trained model. To remove one, delete the folder that 'cfbench cache' names."
        )
    if not (task or method):
        remove_leftovers()  # first, since on a full disk removing entries needs room
    if trained:
        note(f"Removed {remove_trained()} trained models and checkpoints.")
    note(f"Removed {Cache().clear(task, method):,} entries.")


class Stored(NamedTuple):
    path: Path
    description: str
    size: int


def trained_models() -> list[Stored]:
    stored = []
    for path in sorted(trained_dir().glob("*")):
        if path.suffix != ".lock":
            manifest = read_manifest(path)
            description = "checkpoint" if path.suffix == ".checkpoint" else "unfinished"
            if manifest:
                description = f"{manifest['recipe']['model']}, {manifest['log']['steps']:,} steps"
            files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
            stored.append(Stored(path, description, sum(file.stat().st_size for file in files)))
    return stored


def remove_trained() -> int:
    """All but those that a run is training now. Returns how many went."""
    removed = 0
    for path in (one.path for one in trained_models()):
        try:
            with FileLock(trained_dir() / f"{path.name.lstrip('.').partition('.')[0]}.lock", blocking=False):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            removed += 1
        except Timeout:
            warn(f"A run is training {path.name}, so it stays.")
    return removed


def remove_leftovers() -> None:
    work = Cache().path
    for path in work.parent.glob(f"{work.stem}.damaged-*"):
        path.unlink()
