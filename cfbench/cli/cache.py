"""cfbench cache"""

import click

from cfbench.cache.inventory import remove_leftovers, remove_trained, trained_models
from cfbench.cache.work import Work
from cfbench.console import note, printable, size, stdout
from cfbench.errors import UserError
from cfbench.reports.cells import Cell, Table, print_table
from cfbench.storage import cache_dir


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
    work = [[task, kind, f"{count:,}", size(used)] for task, kind, count, used in Work().totals() if task]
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
    note(f"Removed {Work().clear(task, method):,} entries.")
