"""Explaining one text: it goes through the whole pipeline as a sample of its own."""

from collections.abc import Sequence
from dataclasses import replace

from cfbench.config.settings import Settings
from cfbench.config.task import Task
from cfbench.config.templates import split_at_markers, with_markers
from cfbench.core import limits
from cfbench.core.console import warn
from cfbench.core.errors import UserError
from cfbench.core.text import FIXED_PREFIX, Example, editable
from cfbench.data.examples import clean
from cfbench.predictors.user_functions import is_function
from cfbench.results.schema import Record
from cfbench.run.plan import make_plan
from cfbench.run.planning import load_task

ONE_AT_A_TIME = "To explain separate texts, call explain once for each."


def explain_texts(task_name: str | None, texts: Sequence[str], settings: Settings) -> list[tuple[str, Record]]:
    """Return each method's label with its record. `texts` has one text for each field."""
    if not settings.methods:
        settings = replace(settings, methods=["erasure" if is_function(settings.model or "") else "gradnorm2"])
    if max(map(len, texts), default=0) > limits.TEXT_CHARACTERS:
        raise limits.too_long_a_text()
    task, settings = load_task(task_name, settings, len(texts))
    plan = make_plan(task, settings)
    order = _input_order(task)
    if len(texts) != len(order):
        names = ", ".join(field.removeprefix(FIXED_PREFIX) for field in order)
        raise UserError(f"Give --text once for each field of '{task.task}': {names}. {ONE_AT_A_TIME}")
    given = dict(zip(order, texts, strict=True))
    example = Example({field: clean(task, given[field]) for field in task.all_columns})
    if not all(editable(example.fields).values()):
        raise UserError("The text is empty. Give --text something to explain.")
    if len(texts) == 2 and not (task_name or settings.data or settings.prompt):
        warn(f"The two texts are read as one pair, such as a premise and its hypothesis. {ONE_AT_A_TIME}")

    from cfbench.run.estimates import print_estimate
    from cfbench.run.pipeline import run_pipeline
    from cfbench.run.starting import started

    results = []
    with started([plan]) as runs:
        for run in runs:
            run.models.check()
            print_estimate(run, [example])
            results = run_pipeline(run, examples=[example])
    return [(result.summary.method, result.records[0]) for result in results]


def _input_order(task: Task) -> list[str]:
    """The field that each given text fills. With fixed fields, the texts come in the order of the prompt."""
    if not task.fixed_fields:
        return list(task.columns)
    in_prompt = split_at_markers(with_markers(task.doc_to_text, task.all_columns))[1::2]
    return list(dict.fromkeys([*in_prompt, *task.all_columns]))
