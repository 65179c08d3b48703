"""Cutting work into batches that fit."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from cfbench.console import warn

T = TypeVar("T")
R = TypeVar("R")


def cut(work: Sequence[T], fits: Callable[[list[T]], bool]) -> Iterator[list[T]]:
    """Consecutive batches, each as long as fits, and never shorter than one."""
    batch: list[T] = []
    for piece in work:
        if batch and not fits([*batch, piece]):
            yield batch
            batch = []
        batch.append(piece)
    if batch:
        yield batch


def halving_on_oom(run: Callable[[list[T]], Sequence[R]], batch: list[T]) -> list[R]:
    try:
        return list(run(batch))
    except RuntimeError as error:
        # MPS and the CPU allocator raise a plain RuntimeError.
        out_of_memory = isinstance(error, torch.OutOfMemoryError) or re.search(
            "out of memory|can't allocate", str(error)
        )
        if len(batch) == 1 or not out_of_memory:
            raise
    # Outside the handler, whose traceback holds on to the failed pass's tensors.
    warn(f"Out of memory on {len(batch)} rows; trying half as many. A smaller --batch-size avoids this.")
    half = len(batch) // 2
    return halving_on_oom(run, batch[:half]) + halving_on_oom(run, batch[half:])


def map_by_length(
    run: Callable[[list[T]], Sequence[R]],
    work: Sequence[T],
    tokens: Callable[[T], int],
    fits: Callable[[int, int], bool],
) -> list[R]:
    """`run` over batches of similar length. The results are in the order of `work`."""
    lengths = [tokens(piece) for piece in work]
    order = sorted(range(len(work)), key=lengths.__getitem__)
    results: dict[int, R] = {}
    for batch in cut(order, lambda batch: fits(len(batch), len(batch) * lengths[batch[-1]])):
        results.update(zip(batch, halving_on_oom(run, [work[i] for i in batch]), strict=True))
    return [results[i] for i in range(len(work))]


def padded(rows: Sequence[Sequence[int]], fill: int, device: torch.device, left: bool = False) -> torch.Tensor:
    """(rows, longest row)"""
    width = max(map(len, rows))
    full = [
        [fill] * (width - len(row)) + list(row) if left else list(row) + [fill] * (width - len(row)) for row in rows
    ]
    return torch.tensor(full, dtype=torch.long, device=device)


def padding_mask(rows: Sequence[Sequence[int]], device: torch.device, left: bool = False) -> torch.Tensor:
    return padded([[1] * len(row) for row in rows], 0, device, left)
