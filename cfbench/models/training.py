"""The training loop that editors, generators and predictors share.

Up to rounding, the trained model does not depend on the number of processes: they split each batch between them, and
draw the dropout masks that a single process would draw.
"""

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

STEPS_BETWEEN_LOSS_READS = 10  # reading a loss waits for the GPU, so losses are read several at a time
WARM_UP_SHARE = 0.05
BATCHES_SORTED_TOGETHER = 16


class TrainingExample(NamedTuple):
    """One tokenized example: at `positions` of `ids`, the model should predict `targets`.

    For a classifier there is one target, the label, and no positions. `types` holds token type ids, if the model takes
    them.
    """

    ids: Sequence[int]
    targets: Sequence[int]
    positions: Sequence[int] = ()
    types: Sequence[int] = ()


def continuation(prompt: Sequence[int], answer: Sequence[int]) -> TrainingExample:
    """Build an example that teaches a causal model to write `answer` after `prompt`, with no loss on the prompt."""
    return TrainingExample([*prompt, *answer[:-1]], answer, range(len(prompt) - 1, len(prompt) + len(answer) - 1))


def logits_and_targets(
    model: Any, micro_batch: Sequence[TrainingExample], device: torch.device, local_rows: slice = slice(None)
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run the model on `micro_batch[local_rows]`. Return the logits, shape (targets, outputs), and the targets.

    The rows are padded to the length of the whole micro-batch, so that their shapes are the same in every process.
    """
    examples = micro_batch[local_rows]
    pad = getattr(model.config, "pad_token_id", None) or 0
    columns = {
        "input_ids": padded([example.ids for example in micro_batch], pad),
        "attention_mask": padded([[1] * len(example.ids) for example in micro_batch], 0),
    }
    if micro_batch[0].types:
        columns["token_type_ids"] = padded([example.types for example in micro_batch], 0)
    inputs: dict[str, Any] = {name: on_device(rows[local_rows], device) for name, rows in columns.items()}
    places = [(row, position) for row, example in enumerate(examples) for position in example.positions]
    logits = logits_at(model, places, in_float32=False, **inputs) if places else model(**inputs).logits.float()
    return logits, on_device([target for example in examples for target in example.targets], device)


def weights_dtype(training: Training, hardware: Hardware) -> torch.dtype:
    """Return the dtype to load a model in for training.

    Trainable weights need float32. Under LoRA the model's own weights are frozen, so they may be bfloat16.
    """
    return hardware.dtype if training.lora and hardware.dtype == torch.bfloat16 else torch.float32


def fit(
    model: Any,
    job: TrainingJob,
    encode: Callable[[Example, np.random.Generator], TrainingExample],
    hardware: Hardware,
    processes: ProcessGroup,
) -> dict[str, Any]:
    """Train the model in place, resuming from the job's checkpoint if there is one, and return a summary of the log.

    `encode` turns an example into a TrainingExample, drawing any random masks from the generator that it is given. The
    processes split each batch between them, so the batch size doesn't depend on their number.
    """
    training, stopping = job.training, job.training.early_stopping
    examples, held_out = hold_out(job)
    validation_set = [encode(example, keyed_rng(training.seed, example.id, "validation")) for example in held_out]
    steps = step_count(training, len(examples))
    place(model, hardware, may_offload=False).train()
    if processes.size > 1:
        expose_dropout(model)
    if training.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
    trainable = [weights for weights in model.parameters() if weights.requires_grad]
    optimizer = torch.optim.Adam(trainable, lr=training.learning_rate, fused=True)
    checkpoints = Checkpoints(job.checkpoint, optimizer, processes)
    log = checkpoints.restore()
    limit = replace(hardware.batch_limit("backward"), padding_share=1)
    if limit.rows:
        limit.rows *= processes.size
    pending_losses: list[torch.Tensor] = []
    first_step, started = len(log.losses), time.monotonic() - log.seconds
    with progress(f"Training the {job.name}") as advance:
        for step, batch in islice(enumerate(_batches(examples, encode, training)), first_step, steps):
            if has_stalled(stopping, log.validations):
                note(f"Stopped after {step} steps: the last {since_best(log.validations)} validations didn't improve.")
                break
            pending_losses.append(_accumulate_gradients(model, batch, hardware, limit, processes))
            processes.all_reduce(
                [pending_losses[-1], *(weights.grad for weights in trainable if weights.grad is not None)]
            )
            torch.nn.utils.clip_grad_norm_(trainable, 1.0)
            optimizer.param_groups[0]["lr"] = training.learning_rate * rate_factor(training.schedule, steps, step)
            optimizer.step()
            optimizer.zero_grad()
            log.tokens += sum(len(example.ids) for example in batch)
            advance(1 / (steps - first_step))
            validates = stopping is not None and ((step + 1) % stopping.every == 0 or step + 1 == steps)
            if (
                validates
                or hardware.device.type == "cpu"
                or len(pending_losses) == STEPS_BETWEEN_LOSS_READS
                or step + 1 == steps
            ):
                log.losses += torch.stack(pending_losses).tolist()
                log.seconds, pending_losses = time.monotonic() - started, []
                if not math.isfinite(sum(log.losses[-STEPS_BETWEEN_LOSS_READS:])):
                    raise UserError(f"Training diverged by step {step + 1}. Lower its learning rate.")
                if validates:
                    log.validations.append(processes.broadcast(validate(model, job, validation_set, hardware)))
                    if not since_best(log.validations):
                        checkpoints.keep_as_best()
                checkpoints.save_if_due(log)
    checkpoints.return_to_best()
    model.eval()
    return log.summary()


def rate_factor(schedule: str, steps: int, step: int) -> float:
    """Return the factor by which the schedule multiplies the learning rate at this step."""
    if schedule == "halving":  # halves the rate three times, at even intervals
        return 0.5 ** (4 * step // steps)
    if schedule == "linear":
        return min((step + 1) / max(1.0, WARM_UP_SHARE * steps), 1 - step / steps)
    return 1.0


def _batches(
    examples: Sequence[Example], encode: Callable[[Example, np.random.Generator], TrainingExample], training: Training
) -> Iterator[list[TrainingExample]]:
    """Yield batches of examples of similar length, without end. Each epoch has a new order and new random masks."""
    size = training.batch_size
    for epoch in count():
        rng = keyed_rng(training.seed, "order", epoch)
        shuffled = [examples[i] for i in rng.permutation(len(examples))]
        for pool in chunked(shuffled, lambda _: 1, size * BATCHES_SORTED_TOGETHER):
            # The key "lesson" seeds the masks. Changing it would change every trained editor.
            encoded = [encode(example, keyed_rng(training.seed, example.id, "lesson", epoch)) for example in pool]
            encoded.sort(key=lambda example: len(example.ids))
            for start in rng.permutation(range(0, len(encoded), size)):
                yield encoded[start : start + size]


def _accumulate_gradients(
    model: Any, batch: list[TrainingExample], hardware: Hardware, limit: BatchLimit, processes: ProcessGroup
) -> torch.Tensor:
    """Compute this process's share of the gradient of the batch's mean loss, and return its share of that loss.

    The batch is split into as many micro-batches as memory requires.
    """
    target_count = sum(len(example.targets) for example in batch)
    while True:
        total, done = torch.zeros((), device=hardware.device), 0
        try:
            for micro_batch in in_passes(list, batch, [len(example.ids) for example in batch], limit, pads=True):
                # Rows are assigned to processes by their index in the whole batch, because a process that ran out of
                # memory splits the batch into different micro-batches than the others.
                first = (processes.rank - done) % processes.size
                done += len(micro_batch)
                with torch.autocast(hardware.device.type, torch.bfloat16, enabled=hardware.dtype == torch.bfloat16):
                    loss = _local_loss(model, micro_batch, hardware.device, first, processes.size) / target_count
                loss.backward()
                total += loss.detach()
            return total
        except RuntimeError as error:
            if len(micro_batch) <= processes.size or not is_out_of_memory(error):
                raise
            limit.halve(len(micro_batch), len(micro_batch) * len(micro_batch[-1].ids))
            model.zero_grad()  # the failed pass may have added some of its gradients


def _local_loss(
    model: Any, micro_batch: list[TrainingExample], device: torch.device, first: int, process_count: int
) -> torch.Tensor:
    """Return the summed loss of this process's rows: row `first`, and every `process_count`-th row after it.

    A process that has no rows still runs the last row, with zero weight, so that it draws the same dropout masks as the
    others.
    """
    local_rows = slice(min(first, len(micro_batch) - 1), None, process_count)
    with SharedDropout(len(micro_batch), local_rows) if process_count > 1 else nullcontext():
        logits, targets = logits_and_targets(model, micro_batch, device, local_rows)
    loss = F.cross_entropy(logits, targets, reduction="sum")
    return loss if first < len(micro_batch) else loss * 0


def hold_out(job: TrainingJob) -> tuple[list[Example], list[Example]]:
    """Split the job's examples into a training set and a validation set, which is empty without early stopping."""
    if not (stopping := job.training.early_stopping):
        return job.examples, []
    if not (held_out := min(stopping.texts, len(job.examples) // 10)):
        raise UserError("Early stopping needs at least 10 training texts. Add more, or leave out 'early_stopping'.")
    return job.examples[held_out:], job.examples[:held_out]


@torch.no_grad()
def validate(model: Any, job: TrainingJob, examples: Sequence[TrainingExample], hardware: Hardware) -> float:
    """Return a validation score, where higher is better: a predictor's accuracy, or otherwise minus the mean loss."""

    def scores(batch: list[TrainingExample]) -> torch.Tensor:
        with torch.autocast(hardware.device.type, torch.bfloat16, enabled=hardware.dtype == torch.bfloat16):
            logits, targets = logits_and_targets(model, batch, hardware.device)
        if isinstance(job.spec, PredictorSpec):
            return (logits.argmax(-1) == targets).float()
        return -F.cross_entropy(logits, targets, reduction="none")

    model.eval()
    by_length = sorted(examples, key=lambda example: len(example.ids))
    batch_scores = in_passes(
        scores, by_length, [len(example.ids) for example in by_length], hardware.batch_limit("forward"), pads=True
    )
    model.train()
    return torch.cat(batch_scores).mean().item()


def since_best(validations: Sequence[float]) -> int:
    """Return how many validations have followed the best one. A tie does not count as an improvement."""
    return len(validations) - 1 - int(np.argmax(validations)) if validations else 0


def has_stalled(stopping: EarlyStopping | None, validations: Sequence[float]) -> bool:
    """Return whether early stopping should end the training."""
    return stopping is not None and since_best(validations) >= stopping.patience


class SharedDropout(TorchFunctionMode):
    """A context in which dropout draws masks for all `rows` of a micro-batch, and applies those of `local_rows`.

    Each row thus gets the mask that it would get in a single process.
    """

    def __init__(self, rows: int, local_rows: slice) -> None:
        super().__init__()
        self._rows, self._local_rows = rows, local_rows

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...] = (), named: Any = None
    ) -> Any:
        named = named or {}
        if function is F.dropout and named["training"] and named["p"]:
            (values,) = arguments
            if len(values) == len(range(self._rows)[self._local_rows]):
                return values * F.dropout(values.new_ones(self._rows, *values.shape[1:]), named["p"])[self._local_rows]
        return function(*arguments, **named)


def expose_dropout(model: Any) -> None:
    """Switch a model with attention dropout to eager attention.

    A fused attention kernel draws its masks internally, where `SharedDropout` can't replace them.
    """
    rates = (rate for name, rate in model.config.to_dict().items() if "att" in name and "drop" in name)
    if any(isinstance(rate, float) and rate > 0 for rate in rates):
        model.set_attn_implementation("eager")
