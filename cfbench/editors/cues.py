"""The words by which an editor is told the label."""

from collections.abc import Sequence

from cfbench.config.profile import EditorSpec
from cfbench.config.task import Task


def label_cues(labels: Sequence[str]) -> list[str]:
    """Those of a trained editor."""
    return [f"{label}:" for label in labels]


def editor_cues(spec: EditorSpec, task: Task) -> list[str]:
    return [task.cues[label] for label in task.labels] if spec.kind == "prompted" else label_cues(task.labels)
