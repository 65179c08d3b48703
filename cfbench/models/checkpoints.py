"""Keeping a training's state, so that an interrupted one goes on to the very model that it would have made."""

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
LONGEST_SHARE = 0.05  # of the time, where a large model is slow to save


@dataclass
class Log:
    losses: list[float] = field(default_factory=list)  # one for each step so far
    tokens: int = 0
    seconds: float = 0.0
    validations: list[float] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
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
    """The leader alone has the file. Any number of processes can go on from it."""

    def __init__(self, path: Path, optimizer: torch.optim.Optimizer, processes: ProcessGroup) -> None:
        self._path, self._optimizer, self._processes = path, optimizer, processes
        self._learning = optimizer.param_groups[0]["params"]
        # Each card draws its own dropout. The first goes by its type alone, so that training can resume on any card.
        cards = [one for one in dict.fromkeys(weights.device for weights in self._learning) if one.type != "cpu"]
        self._cards = {str(card) if i else card.type: card for i, card in enumerate(cards)}
        self._due = time.monotonic() + INTERVAL_SECONDS
        self._best: list[torch.Tensor] = []  # the leader's alone, since it saves the model

    def keep_as_best(self) -> None:
        if self._processes.is_leader:
            self._best = [weights.detach().to("cpu", copy=True) for weights in self._learning]

    @torch.no_grad()
    def return_to_best(self) -> None:
        for weights, best in zip(self._learning, self._best, strict=False):
            weights.copy_(best)

    def save_if_due(self, log: Log) -> None:
        started = time.monotonic()
        if not self._processes.is_leader or started < self._due:
            return
        state = {
            "format_version": FORMAT_VERSION,
            "log": asdict(log),
            "best": self._best,
            "generators": self._generators(),
            "parameters": [(weights.detach(), self._optimizer.state.get(weights, {})) for weights in self._learning],
        }
        with written_atomically(self._path) as file:
            torch.save(state, file)
        now = time.monotonic()
        self._due = now + max(INTERVAL_SECONDS, (now - started) / LONGEST_SHARE)

    @torch.no_grad()
    def restore(self) -> Log:
        state = self._read() if self._processes.is_leader else {}
        parameters = state.pop("parameters", [None] * len(self._learning))
        self._best = [weights.clone() for weights in state.pop("best", [])]
        if not (state := self._processes.share(state)):
            return Log()
        for weights, own in zip(self._learning, parameters, strict=True):
            saved, moments = self._processes.share(own)  # one at a time, since together they may be many gigabytes
            weights.copy_(saved)
            if moments:
                self._optimizer.state[weights] = {k: v.to(weights.device, copy=True) for k, v in moments.items()}
        torch.set_rng_state(state["generators"]["cpu"].clone())
        for name, card in self._cards.items():
            if name in state["generators"]:
                torch.get_device_module(card).set_rng_state(state["generators"][name].clone(), card)
        log = Log(**state["log"])
        note(f"Going on from the checkpoint at step {len(log.losses)}.")
        return log

    def _generators(self) -> dict[str, torch.Tensor]:
        states = {name: torch.get_device_module(card).get_rng_state(card) for name, card in self._cards.items()}
        return {"cpu": torch.get_rng_state()} | states

    def _read(self) -> dict[str, Any]:
        if not self._path.exists():
            return {}
        try:
            with zipfile.ZipFile(self._path) as archive:  # torch writes checksums, and never reads them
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
    """For an estimate, so a checkpoint that can't be read counts as none."""
    try:
        return len(_load(path)["log"]["losses"])
    except Exception:
        return 0


def _load(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
