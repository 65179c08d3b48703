"""cfbench explain"""

from typing import Any

import click

from cfbench.cli import options
from cfbench.config.task import Task
from cfbench.console import stdout
from cfbench.data.examples import clean
from cfbench.errors import UserError
from cfbench.plan import Settings, make_plan
from cfbench.reports.terminal import print_explanation
from cfbench.results.files import record_json
from cfbench.text import Example


@click.command()
@options.task
@click.option(
    "--text", "texts", multiple=True, required=True, help="The text. Give it once for each of the task's fields."
)
@click.option("--json", "as_json", is_flag=True, help="Print a samples row for each method instead.")
@options.attribution
@options.search
def explain(task_name: str, texts: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Show one text's attributions, and the edits that test them."""
    settings = Settings(**chosen)
    plan = make_plan(options.one_task(task_name, settings), settings)
    example = _example(plan.task, texts)

    from cfbench.estimates.announcing import announce
    from cfbench.execution.starting import started

    with started([plan]) as runs:
        for run in runs:
            unfinished = announce(run, [example])
            run.predict([example])
            run.attribute()
            run.search(unfinished)
            for method in plan.methods:
                (record,) = run.records(method)
                if as_json:
                    click.echo(record_json(record))
                else:
                    stdout.print()
                    print_explanation(method.label, record)


def _example(task: Task, texts: tuple[str, ...]) -> Example:
    if len(texts) != len(task.columns):
        raise UserError(f"Give --text once for each field of '{task.task}': {', '.join(task.columns)}.")
    fields = {field: clean(task, text) for field, text in zip(task.columns, texts, strict=True)}
    if not all(fields.values()):
        raise UserError("The text is empty. Give --text something to explain.")
    return Example(fields)
