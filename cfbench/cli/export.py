"""cfbench export"""

from pathlib import Path
from typing import Any

import click

from cfbench.cli import options
from cfbench.cli.spellings import read_settings
from cfbench.console import note
from cfbench.errors import UserError
from cfbench.plan import make_plan
from cfbench.planning import one_task
from cfbench.storage import ensure_writable


@click.command()
@options.task_if_any
@options.limit
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new .jsonl, .json, .csv, .tsv, .parquet or .xlsx file. [default: print JSON Lines]",
)
@options.attribution
@click.option(
    "--strategy", "strategies", multiple=True, help="With --data, the evaluation's: it decides the rows kept apart."
)
def export(task_name: str | None, output: Path | None, **chosen: Any) -> None:
    """Write the sample's texts, targets and foils, for a tool that scores them elsewhere.

    With --method the rows hold that method's scores. Either way, evaluate --attributions reads them back.
    """
    plan = make_plan(*one_task(task_name, read_settings(chosen)), with_defaults=False)
    if len(plan.methods) > 1:
        raise UserError("A file holds one method's scores. Name one with --method, or none.")
    if output and options.is_first_process():
        if output.exists():
            raise UserError(f"{output} exists, and may hold your scores. Give another --output, or remove it.")
        ensure_writable(output.parent, "Give another file with --output.")

    from cfbench.exporting import FORMATS, exported_rows, json_lines, write_rows

    rows, total = exported_rows(plan)
    if not rows:  # only the first process has them
        return
    message = f"Wrote {len(rows):,} of {total:,} rows"
    if output:
        write_rows(output, rows)
        message += f" to {output}"
        if output.suffix.lower() not in FORMATS:
            message += f" as JSON Lines, since its suffix is none of {', '.join(FORMATS)}"
    else:
        click.echo(json_lines(rows), nl=False)
    note(message + ("; --limit gives more." if plan.limit <= len(rows) < total else "."))
