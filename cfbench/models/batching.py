"""Cutting work into passes that fit, and getting their inputs to the device."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from cfbench.core.console import warn

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class BatchLimit:
    """How much one pass may take. It halves when memory runs out, and stays halved."""

    tokens: int
    rows: int | None = None  # where set, it alone counts
    # A pass's fixed cost is about that of this share of its tokens, so more padding is worth a new one.
    padding_share: float = 1 / 16
    allows_padding: bool = True  # false for a model whose answers change with it

    def fits(self, rows: int, tokens: int, padding: int = 0) -> bool:
        if padding and not self.allows_padding:
            return False
        if self.rows:
            return rows <= self.rows
        return tokens + padding <= self.tokens and padding <= self.padding_share * self.tokens

    def halve(self, rows: int, tokens: int) -> None:
        """After a pass of this size ran out of memory."""
        warn(f"Out of memory on {rows} rows; going on with half as many.")
        self.rows, self.tokens = self.rows and rows // 2, tokens // 2


def is_out_of_memory(error: BaseException) -> bool:
    # MPS and the CPU allocator raise a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("out of memory|can't allocate", str(error)))


def in_passes(
    run: Callable[[list[T]], R], work: Sequence[T], lengths: Sequence[int], budget: BatchLimit, pads: bool
) -> list[R]:
    """`run`'s answer for each of the consecutive batches. Where it `pads` its rows, `lengths` must be ascending."""
    answers = []
    start = 0
    while start < len(work):
        end, tokens = start + 1, lengths[start]
        while end < len(work):
            rows, more = end + 1 - start, tokens + lengths[end]
            if not budget.fits(rows, more, pads * (rows * lengths[end] - more)):
                break
            end, tokens = end + 1, more
        try:
            answers.append(run(list(work[start:end])))
            start = end
        except RuntimeError as error:
            if end - start == 1 or not is_out_of_memory(error):
                raise
            budget.halve(end - start, tokens)
    return answers


def map_by_length(
    run: Callable[[list[T]], Sequence[R]], work: Sequence[T], lengths: Sequence[int], budget: BatchLimit
) -> list[R]:
    """`run` over batches of similar length. The results are in the order of `work`."""
    order = sorted(range(len(work)), key=lengths.__getitem__)
    batches = in_passes(run, [work[i] for i in order], sorted(lengths), budget, pads=True)
    results = dict(zip(order, (result for batch in batches for result in batch), strict=True))
    return [results[i] for i in range(len(work))]


def on_device(values: Any, device: torch.device) -> torch.Tensor:
    """From pinned memory the copy is queued behind the device's work; a plain one would wait for that work."""
    if not isinstance(values, torch.Tensor):
        values = torch.from_numpy(np.asarray(values, dtype=np.int64))
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


def padded(rows: Sequence[Sequence[int] | np.ndarray], fill: int) -> np.ndarray:
    """(rows, longest row), filled on the right."""
    full = np.full((len(rows), max(map(len, rows))), fill, dtype=np.int64)
    for target, row in zip(full, rows, strict=True):
        target[: len(row)] = row
    return full


def padded_inputs(
    rows: Sequence[Sequence[int]],
    pad: int,
    device: torch.device,
    attention: Sequence[Sequence[int]] = (),
    may_omit_mask: bool = True,
) -> dict[str, torch.Tensor]:
    """A model's ids and attention mask. A mask that hides nothing is left out, so that faster kernels apply."""
    inputs = {"input_ids": on_device(padded(rows, pad), device)}
    mask = padded(attention or [[1] * len(row) for row in rows], 0)
    return inputs if may_omit_mask and mask.all() else inputs | {"attention_mask": on_device(mask, device)}
