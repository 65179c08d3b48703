"""The one training loop. Editors and predictors differ only in the lessons that they make of an example."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from cfbench.config.profile import Training
from cfbench.console import note, progress
from cfbench.cutting import cut
from cfbench.digests import keyed_rng
from cfbench.errors import UserError
from cfbench.execution.team import Team
from cfbench.models.batching import Budget, in_passes, is_out_of_memory
from cfbench.models.hardware import Hardware
from cfbench.models.placing import place
from cfbench.text import Example
from cfbench.training.checkpoints import Checkpoints
from cfbench.training.dropout import SharedDropout, expose_dropout
from cfbench.training.lessons import Lesson, answers
from cfbench.training.recipes import Course, step_count
from cfbench.training.stopping import has_stalled, hold_out, since_best, validate

STEPS_BETWEEN_LOOKS = 10  # reading a loss waits for the device
WARM_UP_SHARE = 0.05
BATCHES_SORTED_TOGETHER = 16


def weights_dtype(recipe: Training, hardware: Hardware) -> torch.dtype:
    """Weights that learn need float32; under LoRA the model's own are frozen."""
    return hardware.dtype if recipe.lora and hardware.dtype == torch.bfloat16 else torch.float32


def fit(
    model: Any, course: Course, lesson: Callable[[Example, np.random.Generator], Lesson], hardware: Hardware, team: Team
) -> dict[str, Any]:
    """Train the model in place, and return a log. The team shares each batch, whose size doesn't depend on it."""
    recipe, rule = course.training, course.training.early_stopping
    examples, held_out = hold_out(course)
    tests = [lesson(example, keyed_rng(recipe.seed, example.id, "validation")) for example in held_out]
    steps = step_count(recipe, len(examples))
    place(model, hardware, may_offload=False).train()
    if team.size > 1:
        expose_dropout(model)
    if recipe.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
    learning = [weights for weights in model.parameters() if weights.requires_grad]
    optimizer = torch.optim.Adam(learning, lr=recipe.learning_rate, fused=True)
    checkpoints = Checkpoints(course.checkpoint, optimizer, team)
    log = checkpoints.restore()
    budget = replace(hardware.budget("backward"), padding_share=1)
    budget.rows = budget.rows and budget.rows * team.size
    unread: list[torch.Tensor] = []
    first, started = len(log.losses), time.monotonic() - log.seconds
    with progress(f"Training the {course.name}") as advance:
        for step, batch in islice(enumerate(_batches(examples, lesson, recipe)), first, steps):
            if has_stalled(rule, log.validations):
                note(f"Stopped after {step} steps: the last {since_best(log.validations)} validations were no better.")
                break
            unread.append(_accumulate_gradients(model, batch, hardware, budget, team))
            team.add_up([unread[-1], *(weights.grad for weights in learning if weights.grad is not None)])
            torch.nn.utils.clip_grad_norm_(learning, 1.0)
            optimizer.param_groups[0]["lr"] = recipe.learning_rate * rate_factor(recipe.schedule, steps, step)
            optimizer.step()
            optimizer.zero_grad()
            log.tokens += sum(len(lesson.ids) for lesson in batch)
            advance(1 / (steps - first))
            validates = rule is not None and ((step + 1) % rule.every == 0 or step + 1 == steps)
            if validates or hardware.device.type == "cpu" or len(unread) == STEPS_BETWEEN_LOOKS or step + 1 == steps:
                log.losses += torch.stack(unread).tolist()
                log.seconds, unread = time.monotonic() - started, []
                if not math.isfinite(sum(log.losses[-STEPS_BETWEEN_LOOKS:])):
                    raise UserError(f"Training diverged by step {step + 1}. Lower its learning rate.")
                if validates:
                    log.validations.append(team.share(validate(model, course, tests, hardware)))
                    if not since_best(log.validations):
                        checkpoints.keep_as_best()
                checkpoints.save_if_due(log)
    checkpoints.return_to_best()
    model.eval()
    return log.summary()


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
    with SharedDropout(len(part), own) if processes > 1 else nullcontext():
        logits, targets = answers(model, part, device, own)
    return F.cross_entropy(logits, targets, reduction="sum") * (first < len(part))
