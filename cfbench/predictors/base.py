"""The one door to the model being explained: it sorts, batches, drops duplicates and counts cost."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cfbench.attribution.item import Probe
from cfbench.errors import unknown
from cfbench.models.batching import cut, halving_on_oom, map_by_length
from cfbench.models.hardware import Hardware
from cfbench.models.loading import context_window
from cfbench.predictors.encoding import Encoded, Encoder, Row
from cfbench.predictors.feeding import Feeder, Patch
from cfbench.text import Fields

REPLACEMENTS = ("erase", "unk", "mask", "att-zero", "pad")


class Predictor(ABC):
    def __init__(self, model: Any, encoder: Encoder, labels: Sequence[str], hardware: Hardware) -> None:
        self.model = model
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        self.labels = list(labels)
        self.hardware = hardware
        self.window = context_window(model, self.tokenizer)
        self.feeder = Feeder(model, self.tokenizer)
        self.offsets = np.zeros(len(labels))  # calibration: subtracted from every score
        self.tokens_asked: Counter[str] = Counter()  # "forward" and "backward", before any sharing
        self.identity: dict[str, Any] = {}  # what results record of it

    @abstractmethod
    def forward(self, rows: Sequence[Row], patches: Sequence[Patch] = ()) -> torch.Tensor:
        """(rows, labels): one pass over one batch, uncalibrated."""

    def forget(self) -> None:  # noqa: B027
        """Drop whatever was kept from earlier passes, which a method may have made with a patched model."""

    def encode(self, fields: Fields) -> Encoded:
        return self.encoder.encode(fields)

    def variant(self, encoded: Encoded, keep: Sequence[bool] | np.ndarray, strategy: str) -> Row:
        """The row with every unit that is not kept replaced. It works on ids, so nothing is tokenised again."""
        if strategy not in REPLACEMENTS:
            raise unknown("token strategy", strategy, REPLACEMENTS)
        gone = {i for kept, positions in zip(keep, encoded.unit_tokens, strict=True) if not kept for i in positions}
        row = encoded.row
        if strategy == "erase":
            return Row(*(tuple(value for i, value in enumerate(part) if i not in gone) for part in row))
        if strategy == "att-zero":
            return row._replace(attention=tuple(int(i not in gone) for i in range(len(row.ids))))
        stand_in = self.feeder.stand_ins[strategy].id
        return row._replace(ids=tuple(stand_in if i in gone else id_ for i, id_ in enumerate(row.ids)))

    def embeddings(self, encoded: Encoded) -> torch.Tensor:
        """(text tokens, width)"""
        return self.feeder.embed([encoded.row.ids[i] for i in encoded.text_tokens])

    def stand_in_embedding(self, role: str) -> torch.Tensor:
        """(width,): what `pad`, `mask` or `unk` puts in a token's place."""
        return self.feeder.embed([self.feeder.stand_ins[role].id])[0]

    @torch.no_grad()
    def scores(self, rows: Sequence[Row]) -> np.ndarray:
        """(rows, labels), in float64."""
        self.tokens_asked["forward"] += sum(len(row.ids) for row in rows)
        # A model without special tokens has nothing left of a text that is all erased.
        rows = [row if row.ids else Row((self.feeder.stand_ins["pad"].id,), (1,), (0,)) for row in rows]
        # Like lengths need little padding, and within a length neighbours begin alike.
        distinct = sorted(set(rows), key=lambda row: (len(row.ids), row))
        found: dict[Row, list[float]] = {}
        for batch in cut(distinct, lambda batch: self.hardware.fits(len(batch), self._tokens_in_pass(batch))):
            found.update(zip(batch, halving_on_oom(lambda part: self.forward(part).tolist(), batch), strict=True))
        return np.array([found[row] for row in rows]).reshape(len(rows), len(self.labels)) - self.offsets

    def gradients(self, probes: Sequence[Probe]) -> list[torch.Tensor]:
        """For each probe (objectives, text tokens, width), in float32 on the CPU. All have as many objectives."""
        found = map_by_length(self._gradients, probes, lambda probe: len(probe.encoded.row.ids), self.hardware.fits)
        for probe, gradient in zip(probes, found, strict=True):
            length = len(probe.encoded.row.ids)
            self.tokens_asked.update(forward=length, backward=length * len(gradient))
        return found

    def _tokens_in_pass(self, batch: list[Row]) -> float:
        return len(batch) * len(batch[-1].ids)

    @torch.enable_grad()
    def _gradients(self, probes: list[Probe]) -> list[torch.Tensor]:
        patches = []
        for probe in probes:
            own = self.embeddings(probe.encoded)
            vectors = probe.move(own).to(own) if probe.move else own
            patches.append(Patch(probe.encoded.text_tokens, vectors.detach().requires_grad_()))
        # Confident models saturate a float32 softmax, and MPS has no float64.
        scores = self.forward([probe.encoded.row for probe in probes], patches).cpu().double()
        scores = scores - torch.from_numpy(self.offsets)
        # Rows don't affect each other, so one backward pass of the sum serves them all.
        totals = torch.stack(
            [probe.objectives(row).reshape(-1) for probe, row in zip(probes, scores, strict=True)]
        ).sum(0)
        leaves = [patch.vectors for patch in patches]
        passes = [torch.autograd.grad(total, leaves, retain_graph=True) for total in totals]
        return [torch.stack(gradients).float().cpu() for gradients in zip(*passes, strict=True)]
