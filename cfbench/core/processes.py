"""Running one command in several processes, as started by torchrun or accelerate launch.

The first process is the leader. It alone reads the data and writes the cache and the results. The others run the jobs
that it sends them, so the machines need no shared disk.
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

# A dead process closes its connections and is noticed at once. A live one may wait hours for another run's lock.
WAIT_TIMEOUT = timedelta(days=7)
JOIN_TIMEOUT = timedelta(minutes=10)
BUCKET_BYTES = 2**27
R = TypeVar("R")


class ProcessGroup:
    """The processes of a run. The default is a group of one, which needs no communication."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self._group = rank, size, group
        self._cuda_group: Any = None  # created when CUDA tensors are first summed

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def map(self, local: Any, function: Callable[..., R], jobs: Sequence[tuple[Any, ...]]) -> Iterator[R]:
        """Yields `function(local, *job)` for each job, in order.

        Each process runs one job per round, and passes its own `local` object.
        """
        for first in range(0, len(jobs), self.size):
            round_jobs = jobs[first : first + self.size]
            self._scatter([(function, job) for job in round_jobs] + [()] * (self.size - len(round_jobs)))
            yield from self.gather(function(local, *round_jobs[0]))[: len(round_jobs)]

    def run_on_all(self, local: Any, function: Callable[..., R], *arguments: Any) -> R:
        """Runs the same job in all processes at once, and returns the leader's result."""
        return list(self.map(local, function, [arguments] * self.size))[0]

    def serve(self, local: Any) -> None:
        """Runs the jobs that the leader sends, until it calls `dismiss`."""
        while (job := self._scatter(None)) is not None:
            self.gather(job[0](local, *job[1]) if job else None)

    def dismiss(self) -> None:
        self._scatter([None] * self.size)

    def release(self) -> None:
        """Drops the references to torch's groups, so that destroying those waits for their threads.

        A thread that still frees a message's tensors while Python shuts down would abort the process.
        """
        self._group = self._cuda_group = None

    def gather(self, value: R) -> list[R]:
        """Returns every process's value in the leader. Other processes get only copies of their own."""
        values = [value] * self.size
        if self.size > 1:
            with _connected():
                dist.gather_object(value, values if self.is_leader else None, group=self._group)
        return values

    def broadcast(self, value: R) -> R:
        """Returns the leader's value in every process."""
        holder = [value]
        if self.size > 1:
            with _connected():
                dist.broadcast_object_list(holder, group=self._group)
        return holder[0]

    def all_reduce(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replaces each tensor, in place, by its sum over the processes."""
        if self.size == 1:
            return
        device = tensors[0].device  # with a device map, the other tensors may be on other GPUs
        group = self._group_for(device)
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            same_dtype = [tensor for tensor in tensors if tensor.dtype == dtype]
            for bucket in chunked(same_dtype, lambda tensor: tensor.nbytes, BUCKET_BYTES):
                flat = torch.cat([tensor.to(device).flatten() for tensor in bucket])
                with _connected():
                    dist.all_reduce(flat, group=group)
                for tensor, total in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                    tensor.copy_(total.view_as(tensor))

    def require_same(self, facts: dict[str, Any]) -> None:
        """Raises UserError in the leader if any process reports different `facts`."""
        for rank, theirs in enumerate(self.gather(facts)):
            for name in facts.keys() | theirs.keys():
                if facts.get(name) != theirs.get(name):
                    raise UserError(
                        f"Process {rank} differs from the first in its {name}. "
                        "Run the same command, with the same files and library versions, on every machine."
                    )

    def _group_for(self, device: torch.device) -> Any:
        """Returns an NCCL group if every process has its own GPU, as NCCL requires, and otherwise the Gloo group."""
        if device.type == "cuda" and self._cuda_group is None:
            gpus = self.broadcast(
                self.gather((socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)))
            )
            distinct = len(set(gpus)) == self.size and dist.is_nccl_available()
            self._cuda_group = dist.new_group(backend="nccl", timeout=WAIT_TIMEOUT) if distinct else self._group
        return self._cuda_group or self._group

    def _scatter(self, jobs: list[Any] | None) -> Any:
        """Sends each process its item of the leader's `jobs`, and returns this process's item."""
        holder = [None]
        if self.size > 1:
            with _connected():
                dist.scatter_object_list(holder, jobs, group=self._group)
        return holder[0]


def join_process_group() -> ProcessGroup:
    """Joins the group that the launcher's environment variables describe, or returns a group of one."""
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size < 2:
        return ProcessGroup()
    if not dist.is_initialized():
        try:
            console.note(f"Process {os.environ.get('RANK')} of {size} is joining the others.", "dim")
            dist.init_process_group("gloo", timeout=JOIN_TIMEOUT)
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"WORLD_SIZE is {size}, but the other processes can't be reached ({brief(error)}). "
                "Start cfbench with torchrun or accelerate launch, or unset WORLD_SIZE."
            ) from error
        # Leave the group only at exit. When the others notice, the launcher kills this process, and an error message
        # that it has not printed yet would be lost.
        atexit.register(dist.destroy_process_group)
    processes = ProcessGroup(dist.get_rank(), size, dist.new_group(backend="gloo", timeout=WAIT_TIMEOUT))
    atexit.register(processes.release)  # runs before destroy_process_group, which was registered earlier
    if not processes.is_leader:
        console.keep_quiet()
    return processes


@contextmanager
def _connected() -> Iterator[None]:
    """Turns a communication failure into Stopped."""
    try:
        yield
    except RuntimeError as error:
        raise Stopped(f"Another process of this run has stopped ({brief(error)}).") from error
