"""The one training loop. Editors and predictors differ only in the lessons that they make of an example."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from cfbench.config.profile import Training
from cfbench.console import progress
from cfbench.cutting import cut
from cfbench.digests import keyed_rng
from cfbench.errors import UserError
from cfbench.execution.team import Team
from cfbench.models.batching import Budget, in_passes, is_out_of_memory, on_device, padded
from cfbench.models.hardware import Hardware
from cfbench.models.heads import logits_at
from cfbench.models.placing import place
from cfbench.text import Example
from cfbench.training.checkpoints import Checkpoints
from cfbench.training.dropout import SharedDropout, expose_dropout
from cfbench.training.recipes import Course, step_count

STEPS_BETWEEN_LOOKS = 10  # reading a loss waits for the device
WARM_UP_SHARE = 0.05
BATCHES_SORTED_TOGETHER = 16


class Lesson(NamedTuple):
    """At `positions` of `ids` the model should give `targets`. A classifier has one target and no positions."""

    ids: Sequence[int]
    targets: Sequence[int]
    positions: Sequence[int] = ()
    types: Sequence[int] = ()


def continuation(opening: Sequence[int], answer: Sequence[int]) -> Lesson:
    """Teaches a causal model to write `answer` after `opening`, with no loss on the opening."""
    return Lesson([*opening, *answer[:-1]], answer, range(len(opening) - 1, len(opening) + len(answer) - 1))


def weights_dtype(recipe: Training, hardware: Hardware) -> torch.dtype:
    """Weights that learn need float32; under LoRA the model's own are frozen."""
    return hardware.dtype if recipe.lora and hardware.dtype == torch.bfloat16 else torch.float32


def fit(
    model: Any, course: Course, lesson: Callable[[Example, np.random.Generator], Lesson], hardware: Hardware, team: Team
) -> dict[str, Any]:
    """Train the model in place, and return a log. The team shares each batch, whose size doesn't depend on it."""
    recipe = course.training
    steps = step_count(recipe, len(course.examples))
    place(model, hardware, may_offload=False).train()
    if team.size > 1:
        expose_dropout(model)
    learning = [weights for weights in model.parameters() if weights.requires_grad]
    optimizer = torch.optim.Adam(learning, lr=recipe.learning_rate, fused=True)
    checkpoints = Checkpoints(course.checkpoint, optimizer, team)
    log = checkpoints.restore()
    budget = replace(hardware.budget("backward"), padding_share=1)
    budget.rows = budget.rows and budget.rows * team.size
    unread: list[torch.Tensor] = []
    first, started = len(log.losses), time.monotonic() - log.seconds
    with progress(f"Training the {course.name}") as advance:
        for step, batch in islice(enumerate(_batches(course.examples, lesson, recipe)), first, steps):
            unread.append(_accumulate_gradients(model, batch, hardware, budget, team))
            team.add_up([unread[-1], *(weights.grad for weights in learning if weights.grad is not None)])
            torch.nn.utils.clip_grad_norm_(learning, 1.0)
            optimizer.param_groups[0]["lr"] = recipe.learning_rate * rate_factor(recipe.schedule, steps, step)
            optimizer.step()
            optimizer.zero_grad()
            log.tokens += sum(len(lesson.ids) for lesson in batch)
            advance(1 / (steps - first))
            if hardware.device.type == "cpu" or len(unread) == STEPS_BETWEEN_LOOKS or step + 1 == steps:
                log.losses += torch.stack(unread).tolist()
                log.seconds, unread = time.monotonic() - started, []
                if not math.isfinite(sum(log.losses[-STEPS_BETWEEN_LOOKS:])):
                    raise UserError(f"Training diverged by step {step + 1}. Lower its learning rate.")
                checkpoints.save_if_due(log)
    model.eval()
    tenth = max(1, steps // 10)
    return {
        "steps": steps,
        "tokens": log.tokens,
        "seconds": round(log.seconds, 1),
        "first_loss": float(np.mean(log.losses[:tenth])),
        "last_loss": float(np.mean(log.losses[-tenth:])),
    }


def rate_factor(schedule: str, steps: int, step: int) -> float:
    if schedule == "halving":  # three times, evenly spaced
        return 0.5 ** (4 * step // steps)
    if schedule == "linear":
        return min((step + 1) / max(1.0, WARM_UP_SHARE * steps), 1 - step / steps)
    return 1.0


def _batches(
    examples: Sequence[Example], lesson: Callable[[Example, np.random.Generator], Lesson], recipe: Training
) -> Iterator[list[Lesson]]:
    """Endless batches of like length. Each epoch has its own order and draws each example's masks anew."""
    size = recipe.batch_size
    for epoch in count():
        rng = keyed_rng(recipe.seed, "order", epoch)
        shuffled = [examples[i] for i in rng.permutation(len(examples))]
        for pool in cut(shuffled, lambda _: 1, size * BATCHES_SORTED_TOGETHER):
            lessons = [lesson(example, keyed_rng(recipe.seed, example.id, "lesson", epoch)) for example in pool]
            lessons.sort(key=lambda lesson: len(lesson.ids))
            for start in rng.permutation(range(0, len(lessons), size)):
                yield lessons[start : start + size]


def _accumulate_gradients(
    model: Any, batch: list[Lesson], hardware: Hardware, budget: Budget, team: Team
) -> torch.Tensor:
    """This process's share of the batch's mean loss, taken in as many passes as the device needs."""
    targets = sum(len(lesson.targets) for lesson in batch)
    while True:
        total, done = torch.zeros((), device=hardware.device), 0
        try:
            for part in in_passes(list, batch, [len(lesson.ids) for lesson in batch], budget, pads=True):
                # A row's owner goes by its place in the batch: a process that ran out of memory cuts other parts.
                first = (team.rank - done) % team.size
                done += len(part)
                with torch.autocast(hardware.device.type, torch.bfloat16, enabled=hardware.dtype == torch.bfloat16):
                    loss = _own_loss(model, part, hardware.device, first, team.size) / targets
                loss.backward()
                total += loss.detach()
            return total
        except RuntimeError as error:
            if len(part) <= team.size or not is_out_of_memory(error):
                raise
            budget.halve(len(part), len(part) * len(part[-1].ids))
            model.zero_grad()  # the failed pass may have added some of its gradients


def _own_loss(model: Any, part: list[Lesson], device: torch.device, first: int, processes: int) -> torch.Tensor:
    """Summed over this process's rows. One without any repeats the last for nothing, to draw the same dropout."""
    own = slice(min(first, len(part) - 1), None, processes)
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
    with SharedDropout(len(part), own) if processes > 1 else nullcontext():
        logits = logits_at(model, places, **inputs) if places else model(**inputs).logits.float()
    targets = on_device([target for lesson in lessons for target in lesson.targets], device)
    return F.cross_entropy(logits, targets, reduction="sum") * (first < len(part))
