"""Training checkpoints, from which an interrupted run resumes and ends with exactly the same model."""

import time
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from cfbench.core.console import note, warn
from cfbench.core.errors import UserError, brief
from cfbench.core.files import written_atomically
from cfbench.core.processes import ProcessGroup

FORMAT_VERSION = 1
INTERVAL_SECONDS = 60
MAX_SAVING_SHARE = 0.05  # of the training time; a model that is slow to save is saved less often


@dataclass
class Log:
    """The progress of a training run. Its fields are stored in the checkpoint."""

    losses: list[float] = field(default_factory=list)  # one for each completed step
    tokens: int = 0
    seconds: float = 0.0
    validations: list[float] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        """Return the log as the manifest stores it. The first and last losses are means over a tenth of the steps."""
        tenth = max(1, len(self.losses) // 10)
        return {
            "steps": len(self.losses),
            "tokens": self.tokens,
            "seconds": round(self.seconds, 1),
            "first_loss": sum(self.losses[:tenth]) / tenth,
            "last_loss": sum(self.losses[-tenth:]) / tenth,
            "validations": self.validations,
        }


class Checkpoints:
    """Saves and restores the training state, and remembers the best weights for early stopping.

    Only the leader process reads and writes the file. A run may resume with a different number of processes.
    """

    def __init__(self, path: Path, optimizer: torch.optim.Optimizer, processes: ProcessGroup) -> None:
        self._path, self._optimizer, self._processes = path, optimizer, processes
        self._trainable = optimizer.param_groups[0]["params"]
        # Each GPU has its own random generator for dropout. The first is stored under its type ("cuda") without an
        # index, so that training can resume on any GPU.
        gpus = [
            device for device in dict.fromkeys(weights.device for weights in self._trainable) if device.type != "cpu"
        ]
        self._gpus = {str(gpu) if i else gpu.type: gpu for i, gpu in enumerate(gpus)}
        self._due = time.monotonic() + INTERVAL_SECONDS
        self._best: list[torch.Tensor] = []  # kept only by the leader, which saves the model

    def keep_as_best(self) -> None:
        """Remember the current weights as the best so far."""
        if self._processes.is_leader:
            self._best = [weights.detach().to("cpu", copy=True) for weights in self._trainable]

    @torch.no_grad()
    def return_to_best(self) -> None:
        """Load the weights that `keep_as_best` remembered, if there are any."""
        for weights, best in zip(self._trainable, self._best, strict=False):
            weights.copy_(best)

    def save_if_due(self, log: Log) -> None:
        """Write a checkpoint if enough time has passed since the last one."""
        started = time.monotonic()
        if not self._processes.is_leader or started < self._due:
            return
        state = {
            "format_version": FORMAT_VERSION,
            "log": asdict(log),
            "best": self._best,
            "generators": self._generators(),
            "parameters": [(weights.detach(), self._optimizer.state.get(weights, {})) for weights in self._trainable],
        }
        with written_atomically(self._path) as file:
            torch.save(state, file)
        now = time.monotonic()
        self._due = now + max(INTERVAL_SECONDS, (now - started) / MAX_SAVING_SHARE)

    @torch.no_grad()
    def restore(self) -> Log:
        """Restore weights, optimizer state and random generators in every process, and return the log so far.

        Without a checkpoint, this changes nothing and returns an empty log.
        """
        state = self._read() if self._processes.is_leader else {}
        parameters = state.pop("parameters", [None] * len(self._trainable))
        self._best = [weights.clone() for weights in state.pop("best", [])]
        if not (state := self._processes.broadcast(state)):
            return Log()
        for weights, stored in zip(self._trainable, parameters, strict=True):
            saved, moments = self._processes.broadcast(stored)  # one at a time: together they may take many GB
            weights.copy_(saved)
            if moments:
                self._optimizer.state[weights] = {k: v.to(weights.device, copy=True) for k, v in moments.items()}
        torch.set_rng_state(state["generators"]["cpu"].clone())
        for name, gpu in self._gpus.items():
            if name in state["generators"]:
                torch.get_device_module(gpu).set_rng_state(state["generators"][name].clone(), gpu)
        log = Log(**state["log"])
        note(f"Resuming from the checkpoint at step {len(log.losses)}.")
        return log

    def _generators(self) -> dict[str, torch.Tensor]:
        """Return the states of the random generators, by device."""
        states = {name: torch.get_device_module(gpu).get_rng_state(gpu) for name, gpu in self._gpus.items()}
        return {"cpu": torch.get_rng_state()} | states

    def _read(self) -> dict[str, Any]:
        """Return the stored state, or an empty dict if the file is missing or damaged."""
        if not self._path.exists():
            return {}
        try:
            with zipfile.ZipFile(self._path) as archive:  # torch writes checksums but never verifies them
                if damaged := archive.testzip():
                    raise ValueError(f"{damaged} has changed")
            state = _load(self._path)
        except Exception as error:  # a damaged archive or pickle can fail in any way
            warn(f"The checkpoint {self._path} is damaged ({brief(error)}). Training starts again.")
            return {}
        if state["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self._path} was written by a newer cfbench. Upgrade cfbench, or delete that file.")
        return state


def steps_done(path: Path) -> int:
    """Return how many steps a checkpoint has completed. Only estimates use this, so an unreadable file counts as 0."""
    try:
        return len(_load(path)["log"]["losses"])
    except Exception:
        return 0


def _load(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
