"""One text through the whole pipeline."""

from collections.abc import Sequence
from dataclasses import replace

from cfbench.data import limits
from cfbench.data.examples import clean
from cfbench.errors import UserError
from cfbench.models.functions import is_function
from cfbench.plan import make_plan
from cfbench.planning import one_task
from cfbench.results.schema import Record
from cfbench.settings import Settings
from cfbench.text import Example


def explained(task_name: str | None, texts: Sequence[str], settings: Settings) -> list[tuple[str, Record]]:
    """Each method with its record."""
    if not settings.methods:
        settings = replace(settings, methods=["erasure" if is_function(settings.model or "") else "gradnorm2"])
    if max(map(len, texts), default=0) > limits.TEXT_CHARACTERS:
        raise limits.too_long_a_text()
    task, settings = one_task(task_name, settings, len(texts))
    plan = make_plan(task, settings)
    if len(texts) != len(task.columns):
        raise UserError(f"Give --text once for each field of '{task.task}': {', '.join(task.columns)}.")
    example = Example({field: clean(task, text) for field, text in zip(task.columns, texts, strict=True)})
    if not all(example.fields.values()):
        raise UserError("The text is empty. Give --text something to explain.")

    from cfbench.estimates.announcing import announce
    from cfbench.execution.starting import started

    found = []
    with started([plan]) as runs:
        for run in runs:
            unfinished = announce(run, [example])
            run.predict([example])
            run.attribute()
            run.search(unfinished)
            found = [(method.label, run.records(method)[0]) for method in plan.methods]
    return found
