"""The one training loop. Editors and predictors differ only in the lessons that they make of an example."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from cfbench.config.profile import Training
from cfbench.console import progress
from cfbench.data.examples import examples_digest
from cfbench.digests import keyed_rng
from cfbench.errors import UserError
from cfbench.models.batching import cut, padded, padding_mask
from cfbench.models.hardware import Hardware
from cfbench.models.heads import logits_at
from cfbench.models.loading import revision
from cfbench.text import Example

# Raise this with any change to the loop, the lessons or the editors' formats that would train another model.
PROCEDURE_VERSION = 1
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


def describe_training(
    model: str, recipe: Training, labels: list[str], examples: Sequence[Example], hardware: Hardware
) -> dict[str, Any]:
    """What decides any trained model, and so belongs in its key in the cache."""
    return {
        "procedure": PROCEDURE_VERSION,
        "model": model,
        "revision": revision(model),
        "training": recipe.model_dump(),
        "precision": "bfloat16" if hardware.dtype == torch.bfloat16 else "float32",
        "labels": labels,
        "examples": examples_digest(examples),
    }


def weights_dtype(recipe: Training, hardware: Hardware) -> torch.dtype:
    """Weights that learn need float32; under LoRA the model's own are frozen."""
    return hardware.dtype if recipe.lora and hardware.dtype == torch.bfloat16 else torch.float32


def fit(
    model: Any,
    examples: Sequence[Example],
    lesson: Callable[[Example, np.random.Generator], Lesson],
    recipe: Training,
    hardware: Hardware,
    description: str,
) -> dict[str, Any]:
    """Train the model in place, and return a log of the training."""
    steps = recipe.steps or (recipe.epochs or 1) * math.ceil(len(examples) / recipe.batch_size)
    model.to(hardware.device).train()
    learning = [weights for weights in model.parameters() if weights.requires_grad]
    optimizer = torch.optim.Adam(learning, lr=recipe.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(rate_factor, recipe.schedule, steps))
    losses, tokens, started = [], 0, time.monotonic()
    with progress(description, steps) as advance:
        for batch in islice(_batches(examples, lesson, recipe), steps):
            losses.append(_accumulate_gradients(model, batch, hardware))
            if not math.isfinite(losses[-1]):
                raise UserError(f"Training diverged at step {len(losses)}. Lower its learning rate.")
            torch.nn.utils.clip_grad_norm_(learning, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            tokens += sum(len(lesson.ids) for lesson in batch)
            advance(1)
    model.eval().cpu()
    tenth = max(1, steps // 10)
    return {
        "steps": steps,
        "tokens": tokens,
        "seconds": round(time.monotonic() - started, 1),
        "first_loss": float(np.mean(losses[:tenth])),
        "last_loss": float(np.mean(losses[-tenth:])),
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
        for pool in cut(shuffled, lambda pool: len(pool) <= size * BATCHES_SORTED_TOGETHER):
            lessons = [lesson(example, keyed_rng(recipe.seed, example.id, "lesson", epoch)) for example in pool]
            lessons.sort(key=lambda lesson: len(lesson.ids))
            for start in rng.permutation(range(0, len(lessons), size)):
                yield lessons[start : start + size]


def _accumulate_gradients(model: Any, batch: list[Lesson], hardware: Hardware) -> float:
    """The batch's mean loss, taken in as many passes as the device needs."""
    targets = sum(len(lesson.targets) for lesson in batch)
    total = 0.0
    for part in cut(batch, lambda part: hardware.fits(len(part), len(part) * len(part[-1].ids))):
        with torch.autocast(hardware.device.type, torch.bfloat16, enabled=hardware.dtype == torch.bfloat16):
            loss = _summed_loss(model, part, hardware.device) / targets
        loss.backward()
        total += loss.item()
    return total


def _summed_loss(model: Any, lessons: list[Lesson], device: torch.device) -> torch.Tensor:
    ids = [lesson.ids for lesson in lessons]
    pad = getattr(model.config, "pad_token_id", None) or 0
    inputs = {"input_ids": padded(ids, pad, device), "attention_mask": padding_mask(ids, device)}
    if lessons[0].types:
        inputs["token_type_ids"] = padded([lesson.types for lesson in lessons], 0, device)
    if places := [(row, position) for row, lesson in enumerate(lessons) for position in lesson.positions]:
        rows, positions = torch.tensor(places, device=device).T
        logits = logits_at(model, rows, positions, None, **inputs)
    else:
        logits = model(**inputs).logits.float()
    targets = torch.tensor([target for lesson in lessons for target in lesson.targets], device=device)
    return F.cross_entropy(logits, targets, reduction="sum")
