"""What a model is taught from one example, and what it answers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cfbench.models.batching import on_device, padded
from cfbench.models.heads import logits_at


class Lesson(NamedTuple):
    """At `positions` of `ids` the model should give `targets`. A classifier has one target and no positions."""

    ids: Sequence[int]
    targets: Sequence[int]
    positions: Sequence[int] = ()
    types: Sequence[int] = ()


def continuation(opening: Sequence[int], answer: Sequence[int]) -> Lesson:
    """Teaches a causal model to write `answer` after `opening`, with no loss on the opening."""
    return Lesson([*opening, *answer[:-1]], answer, range(len(opening) - 1, len(opening) + len(answer) - 1))


def answers(
    model: Any, part: Sequence[Lesson], device: torch.device, own: slice = slice(None)
) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits (targets, outputs) and the targets of the `own` lessons, which are padded as the whole part is."""
    lessons = part[own]
    pad = getattr(model.config, "pad_token_id", None) or 0
    columns = {
        "input_ids": padded([one.ids for one in part], pad),
        "attention_mask": padded([[1] * len(one.ids) for one in part], 0),
    }
    if part[0].types:
        columns["token_type_ids"] = padded([one.types for one in part], 0)
    inputs: dict[str, Any] = {name: on_device(rows[own], device) for name, rows in columns.items()}
    places = [(row, position) for row, lesson in enumerate(lessons) for position in lesson.positions]
    logits = logits_at(model, places, in_float32=False, **inputs) if places else model(**inputs).logits.float()
    return logits, on_device([target for lesson in lessons for target in lesson.targets], device)
