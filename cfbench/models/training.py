"""The training loop that editors, generators and predictors share."""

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
from torch.overrides import TorchFunctionMode

from cfbench.config.profile import EarlyStopping, PredictorSpec, Training
from cfbench.core.console import note, progress
from cfbench.core.digests import keyed_rng
from cfbench.core.errors import UserError
from cfbench.core.limits import chunked
from cfbench.core.processes import ProcessGroup
from cfbench.core.text import Example
from cfbench.models.batching import BatchLimit, in_passes, is_out_of_memory, on_device, padded
from cfbench.models.checkpoints import Checkpoints
from cfbench.models.hardware import Hardware
from cfbench.models.heads import logits_at
from cfbench.models.placement import place
from cfbench.models.trained import TrainingJob, step_count

STEPS_BETWEEN_LOOKS = 10  # reading a loss waits for the device
WARM_UP_SHARE = 0.05
BATCHES_SORTED_TOGETHER = 16


class TrainingExample(NamedTuple):
    """At `positions` of `ids` the model should give `targets`. A classifier has one target and no positions."""

    ids: Sequence[int]
    targets: Sequence[int]
    positions: Sequence[int] = ()
    types: Sequence[int] = ()


def continuation(opening: Sequence[int], answer: Sequence[int]) -> TrainingExample:
    """Teaches a causal model to write `answer` after `opening`, with no loss on the opening."""
    return TrainingExample([*opening, *answer[:-1]], answer, range(len(opening) - 1, len(opening) + len(answer) - 1))


def logits_and_targets(
    model: Any, part: Sequence[TrainingExample], device: torch.device, own: slice = slice(None)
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


def weights_dtype(recipe: Training, hardware: Hardware) -> torch.dtype:
    """Weights that learn need float32; under LoRA the model's own are frozen."""
    return hardware.dtype if recipe.lora and hardware.dtype == torch.bfloat16 else torch.float32


def fit(
    model: Any,
    job: TrainingJob,
    lesson: Callable[[Example, np.random.Generator], TrainingExample],
    hardware: Hardware,
    processes: ProcessGroup,
) -> dict[str, Any]:
    """Train the model in place, and return a log. The processes shares each batch, whose size doesn't depend on it."""
    recipe, rule = job.training, job.training.early_stopping
    examples, held_out = hold_out(job)
    tests = [lesson(example, keyed_rng(recipe.seed, example.id, "validation")) for example in held_out]
    steps = step_count(recipe, len(examples))
    place(model, hardware, may_offload=False).train()
    if processes.size > 1:
        expose_dropout(model)
    if recipe.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
    learning = [weights for weights in model.parameters() if weights.requires_grad]
    optimizer = torch.optim.Adam(learning, lr=recipe.learning_rate, fused=True)
    checkpoints = Checkpoints(job.checkpoint, optimizer, processes)
    log = checkpoints.restore()
    budget = replace(hardware.budget("backward"), padding_share=1)
    budget.rows = budget.rows and budget.rows * processes.size
    unread: list[torch.Tensor] = []
    first, started = len(log.losses), time.monotonic() - log.seconds
    with progress(f"Training the {job.name}") as advance:
        for step, batch in islice(enumerate(_batches(examples, lesson, recipe)), first, steps):
            if has_stalled(rule, log.validations):
                note(f"Stopped after {step} steps: the last {since_best(log.validations)} validations were no better.")
                break
            unread.append(_accumulate_gradients(model, batch, hardware, budget, processes))
            processes.add_up([unread[-1], *(weights.grad for weights in learning if weights.grad is not None)])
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
                    log.validations.append(processes.share(validate(model, job, tests, hardware)))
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
    examples: Sequence[Example], lesson: Callable[[Example, np.random.Generator], TrainingExample], recipe: Training
) -> Iterator[list[TrainingExample]]:
    """Endless batches of like length. Each epoch has its own order and draws each example's masks anew."""
    size = recipe.batch_size
    for epoch in count():
        rng = keyed_rng(recipe.seed, "order", epoch)
        shuffled = [examples[i] for i in rng.permutation(len(examples))]
        for pool in chunked(shuffled, lambda _: 1, size * BATCHES_SORTED_TOGETHER):
            lessons = [lesson(example, keyed_rng(recipe.seed, example.id, "lesson", epoch)) for example in pool]
            lessons.sort(key=lambda lesson: len(lesson.ids))
            for start in rng.permutation(range(0, len(lessons), size)):
                yield lessons[start : start + size]


def _accumulate_gradients(
    model: Any, batch: list[TrainingExample], hardware: Hardware, budget: BatchLimit, processes: ProcessGroup
) -> torch.Tensor:
    """This process's share of the batch's mean loss, taken in as many passes as the device needs."""
    targets = sum(len(lesson.targets) for lesson in batch)
    while True:
        total, done = torch.zeros((), device=hardware.device), 0
        try:
            for part in in_passes(list, batch, [len(lesson.ids) for lesson in batch], budget, pads=True):
                # A row's owner goes by its place in the batch: a process that ran out of memory cuts other parts.
                first = (processes.rank - done) % processes.size
                done += len(part)
                with torch.autocast(hardware.device.type, torch.bfloat16, enabled=hardware.dtype == torch.bfloat16):
                    loss = _own_loss(model, part, hardware.device, first, processes.size) / targets
                loss.backward()
                total += loss.detach()
            return total
        except RuntimeError as error:
            if len(part) <= processes.size or not is_out_of_memory(error):
                raise
            budget.halve(len(part), len(part) * len(part[-1].ids))
            model.zero_grad()  # the failed pass may have added some of its gradients


def _own_loss(
    model: Any, part: list[TrainingExample], device: torch.device, first: int, processes: int
) -> torch.Tensor:
    """Summed over this process's rows. One without any repeats the last for nothing, to draw the same dropout."""
    own = slice(min(first, len(part) - 1), None, processes)
    with SharedDropout(len(part), own) if processes > 1 else nullcontext():
        logits, targets = logits_and_targets(model, part, device, own)
    return F.cross_entropy(logits, targets, reduction="sum") * (first < len(part))


def hold_out(job: TrainingJob) -> tuple[list[Example], list[Example]]:
    """The examples to learn from, and those to validate on."""
    if not (rule := job.training.early_stopping):
        return job.examples, []
    if not (count := min(rule.texts, len(job.examples) // 10)):
        raise UserError("Early stopping needs at least 10 training texts. Add more, or leave out 'early_stopping'.")
    return job.examples[count:], job.examples[:count]


@torch.no_grad()
def validate(model: Any, job: TrainingJob, lessons: Sequence[TrainingExample], hardware: Hardware) -> float:
    """Higher is better: the accuracy, or minus the mean loss."""

    def scores(part: list[TrainingExample]) -> torch.Tensor:
        with torch.autocast(hardware.device.type, torch.bfloat16, enabled=hardware.dtype == torch.bfloat16):
            logits, targets = logits_and_targets(model, part, hardware.device)
        if isinstance(job.spec, PredictorSpec):
            return (logits.argmax(-1) == targets).float()
        return -F.cross_entropy(logits, targets, reduction="none")

    model.eval()
    in_order = sorted(lessons, key=lambda lesson: len(lesson.ids))
    found = in_passes(scores, in_order, [len(one.ids) for one in in_order], hardware.budget("forward"), pads=True)
    model.train()
    return torch.cat(found).mean().item()


def since_best(validations: Sequence[float]) -> int:
    """How many have followed the best. An equal one is no improvement."""
    return len(validations) - 1 - int(np.argmax(validations)) if validations else 0


def has_stalled(rule: EarlyStopping | None, validations: Sequence[float]) -> bool:
    return rule is not None and since_best(validations) >= rule.patience


class SharedDropout(TorchFunctionMode):
    """Draws the masks of all the pass's `rows`, as one process would, and applies those of its `own`."""

    def __init__(self, rows: int, own: slice) -> None:
        super().__init__()
        self._rows, self._own = rows, own

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...] = (), named: Any = None
    ) -> Any:
        named = named or {}
        if function is F.dropout and named["training"] and named["p"]:
            (values,) = arguments
            if len(values) == len(range(self._rows)[self._own]):
                return values * F.dropout(values.new_ones(self._rows, *values.shape[1:]), named["p"])[self._own]
        return function(*arguments, **named)


def expose_dropout(model: Any) -> None:
    """A fused attention kernel draws its masks inside, where `SharedDropout` can't reach."""
    rates = (rate for name, rate in model.config.to_dict().items() if "att" in name and "drop" in name)
    if any(isinstance(rate, float) and rate > 0 for rate in rates):
        model.set_attn_implementation("eager")
