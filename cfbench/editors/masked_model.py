"""Asking a masked language model about masks, for editors and generators alike."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from cfbench.editors.formats import MaskedFormat
from cfbench.models.batching import map_by_length, padded_inputs
from cfbench.models.hardware import Hardware
from cfbench.models.heads import Place, can_trim, logits_at, trimmable_projections, trimmed

T = TypeVar("T")
R = TypeVar("R")


class MaskedModel:
    def __init__(self, model: Any, form: MaskedFormat, hardware: Hardware) -> None:
        self._model, self._device, self._budget = model, hardware.device, hardware.budget("forward")
        self._pad = form.tokenizer.pad_token_id or 0
        probe = form.row([form.mask] * 2, 0)[0]
        self._trims, self._projections = can_trim(model, probe, 1), trimmable_projections(model, probe, 1)

    def in_batches(self, run: Callable[[list[T]], Sequence[R]], work: Sequence[T], tokens: Sequence[int]) -> list[R]:
        return map_by_length(run, work, tokens, self._budget)

    def logits(self, rows: Sequence[Sequence[int]], places: Sequence[Place]) -> torch.Tensor:
        """(places, vocabulary), from one pass."""
        with ExitStack() as stack:
            for part in self._projections:
                stack.enter_context(trimmed(self._model, places, part=part))
            return logits_at(self._model, places, None, self._trims, **padded_inputs(rows, self._pad, self._device))
