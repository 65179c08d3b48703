"""Saying, before the run, what was made of the user's model and file."""

from cfbench.config.task import Task
from cfbench.console import note
from cfbench.own.labels import Value
from cfbench.settings import Settings


def show_task(task: Task, settings: Settings, values: dict[str, Value], is_prompted: bool) -> None:
    if settings.data:
        texts = " and ".join(map(repr, task.columns.values()))
        labels = f"labels in {task.doc_to_target!r}" if task.doc_to_target else "no labels"
        sheet = f", sheet {task.table.sheet!r}" if task.table and task.table.sheet else ""
        note(f"Data: {settings.data.name}{sheet}, with texts in {texts} and {labels}.")
    if task.fixed_fields:
        fixed = ", ".join(map(repr, task.fixed_fields.values()))
        note(f"Filled into the prompt, and never scored or edited: {fixed}. --text-column names what is.")
    if task.table and task.training_split:
        note(f"{1 - task.table.test_share:.0%} of the rows are kept apart, for training, cues or calibration.")
    note("Labels:")
    for position, label in list(enumerate(task.labels))[:30]:
        spelled = ", ".join(repr(values[value].text) for value in task.label_values[label] if value in values)
        parts = [f"output {position}"] * settings.labels_in_order + [f"{spelled} in the file"] * bool(spelled)
        parts += [f"cue {task.cues[label]!r}"] if is_prompted and task.cues else []
        note(f"  {label}: {'; '.join(parts)}".rstrip(": "))
    if len(task.labels) > 30:
        note(f"  and {len(task.labels) - 30} more")
    if unlabelled := [repr(values[value].text) for value in task.unlabelled if value in values]:
        note(f"  no label: {', '.join(unlabelled[:30])} in the file")
