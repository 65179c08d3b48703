"""The processes of a run. The first leads: it alone reads the data and writes the work and the results.

The others do the jobs that it sends them, so machines need no shared disk. One process is a processes of one.
"""

import atexit
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from cfbench.core import console
from cfbench.core.errors import Stopped, UserError, brief
from cfbench.core.limits import chunked

# A dead process closes its connections and is noticed at once. A live one may wait hours, as for another run's lock.
PATIENCE = timedelta(days=7)
JOINING = timedelta(minutes=10)
BUCKET_BYTES = 2**27
R = TypeVar("R")


class ProcessGroup:
    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self._group = rank, size, group
        self._cards: Any = None  # the NCCL group, once the first gradients are summed

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def map(self, local: Any, function: Callable[..., R], jobs: Sequence[tuple[Any, ...]]) -> Iterator[R]:
        """`function(local, *job)` for each job, in order. A process takes one job a round, with its own `local`."""
        for first in range(0, len(jobs), self.size):
            own = jobs[first : first + self.size]
            self._receive([(function, job) for job in own] + [()] * (self.size - len(own)))
            yield from self.gather(function(local, *own[0]))[: len(own)]

    def everyone(self, local: Any, function: Callable[..., R], *arguments: Any) -> R:
        """The same job in all processes at once. Returns the leader's answer."""
        return list(self.map(local, function, [arguments] * self.size))[0]

    def serve(self, local: Any) -> None:
        """Do the leader's jobs until it calls `dismiss`."""
        while (order := self._receive(None)) is not None:
            self.gather(order[0](local, *order[1]) if order else None)

    def dismiss(self) -> None:
        self._receive([None] * self.size)

    def gather(self, value: R) -> list[R]:
        """For the leader, every process's value."""
        values = [value] * self.size
        if self.size > 1:
            with _connected():
                dist.gather_object(value, values if self.is_leader else None, group=self._group)
        return values

    def share(self, value: R) -> R:
        """The leader's value, for all."""
        holder = [value]
        if self.size > 1:
            with _connected():
                dist.broadcast_object_list(holder, group=self._group)
        return holder[0]

    def add_up(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.size == 1:
            return
        device = tensors[0].device  # under a device map, the others may be on other cards
        group = self._group_for(device)
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            for bucket in chunked(alike, lambda tensor: tensor.nbytes, BUCKET_BYTES):
                flat = torch.cat([tensor.to(device).flatten() for tensor in bucket])
                with _connected():
                    dist.all_reduce(flat, group=group)
                for tensor, total in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                    tensor.copy_(total.view_as(tensor))

    def require_same(self, facts: dict[str, Any]) -> None:
        """Refuse a processes whose members would compute different things."""
        for rank, theirs in enumerate(self.gather(facts)):
            for name in facts.keys() | theirs.keys():
                if facts.get(name) != theirs.get(name):
                    raise UserError(
                        f"Process {rank} differs from the first in its {name}. "
                        "Run the same command, with the same files and library versions, on every machine."
                    )

    def _group_for(self, device: torch.device) -> Any:
        """NCCL where every process has a card to itself, which NCCL demands. Otherwise Gloo."""
        if device.type == "cuda" and self._cards is None:
            cards = self.share(self.gather((socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid))))
            distinct = len(set(cards)) == self.size and dist.is_nccl_available()
            self._cards = dist.new_group(backend="nccl", timeout=PATIENCE) if distinct else self._group
        return self._cards or self._group

    def _receive(self, orders: list[Any] | None) -> Any:
        holder = [None]
        if self.size > 1:
            with _connected():
                dist.scatter_object_list(holder, orders, group=self._group)
        return holder[0]


def join_process_group() -> ProcessGroup:
    """torchrun and accelerate launch say in the environment who the others are."""
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size < 2:
        return ProcessGroup()
    if not dist.is_initialized():
        try:
            console.note(f"Process {os.environ.get('RANK')} of {size} is joining the others.", "dim")
            dist.init_process_group("gloo", timeout=JOINING)
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"WORLD_SIZE is {size}, but the other processes can't be reached ({brief(error)}). "
                "Start cfbench with torchrun or accelerate launch, or unset WORLD_SIZE."
            ) from error
        # At exit and no sooner: once the others see it, the launcher ends this process, whose message may be unsaid.
        atexit.register(dist.destroy_process_group)
    processes = ProcessGroup(dist.get_rank(), size, dist.new_group(backend="gloo", timeout=PATIENCE))
    if not processes.is_leader:
        console.keep_quiet()
    return processes


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Stopped(f"Another process of this run has stopped ({brief(error)}).") from error
