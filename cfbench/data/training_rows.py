"""A pinned part of a training split, named by ids, so that every copy that has those rows gives the same examples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from cfbench.config.files import Schema
from cfbench.config.task import Task
from cfbench.digests import labels_digest
from cfbench.errors import UserError
from cfbench.text import Example

SUFFIX = ".training.json"
ID_LENGTH = 12  # of an id's 16 hex digits. `examples` is a digest of the whole ids, so a chance match is noticed


class TrainingRows(Schema):
    examples: str  # the digest that recipes record
    ids: dict[str, str]  # by label, separated by spaces

    @classmethod
    def of(cls, task: Task, examples: Sequence[Example]) -> Self:
        ids = {
            label: " ".join(sorted(one.id[:ID_LENGTH] for one in examples if one.label == number))
            for number, label in enumerate(task.labels)
        }
        return cls(examples=labels_digest((one.id, one.label) for one in examples), ids=ids)

    def select(self, task: Task, examples: Sequence[Example]) -> list[Example]:
        """The pinned ones, in the given order. Their labels are pinned too: a split may repeat a text with another."""
        labels = {id_: number for number, label in enumerate(task.labels) for id_ in self.ids.get(label, "").split()}
        chosen = [replace(one, label=labels[id_]) for one in examples if (id_ := one.id[:ID_LENGTH]) in labels]
        if labels_digest((one.id, one.label) for one in chosen) != self.examples:
            raise UserError(
                f"The suite trains and calibrates on {len(labels):,} pinned rows of '{task.task}', and this copy of "
                f"its training split matches {len(chosen):,}. Use the complete split, as the hub has it."
            )
        return chosen
