"""The words by which an editor or a generator is told the label."""

from collections.abc import Sequence
from typing import NamedTuple

from cfbench.config.profile import EditorSpec, GeneratorSpec
from cfbench.config.task import Task


class Cues(NamedTuple):
    """One of each for every label."""

    before: Sequence[str]
    between: Sequence[str] = ()  # the texts of a pair; an empty one is the model's own separator

    @property
    def words(self) -> list[str]:
        return [*self.before, *self.between]


def cues_for(spec: EditorSpec | GeneratorSpec, task: Task) -> Cues:
    """A pair's label is a relation, which words such as "No," between its texts say best."""
    is_pair = len(task.columns) > 1
    if spec.kind == "mlm":
        return Cues([""], [""] * is_pair)
    own = [task.cues.get(label, "") if isinstance(spec, EditorSpec) else "" for label in task.labels]
    if spec.kind == "prompted":
        return Cues([""] * len(own), own) if is_pair else Cues(own)
    return Cues([f"{label}:" for label in task.labels], own if is_pair else ())
