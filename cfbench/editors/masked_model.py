"""Asking a masked language model about masks, for editors and generators alike."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from cfbench.editors.formats import MaskedFormat
from cfbench.models.batching import map_by_length, padded_inputs
from cfbench.models.hardware import Hardware
from cfbench.models.heads import Place, can_trim, logits_at

T = TypeVar("T")
R = TypeVar("R")


class MaskedModel:
    def __init__(self, model: Any, form: MaskedFormat, hardware: Hardware) -> None:
        self._model, self._device, self._budget = model, hardware.device, hardware.budget("forward")
        self._pad = form.tokenizer.pad_token_id or 0
        self._trims = can_trim(model, form.row([form.mask] * 2, 0)[0], 1)

    def in_batches(self, run: Callable[[list[T]], Sequence[R]], work: Sequence[T], tokens: Sequence[int]) -> list[R]:
        return map_by_length(run, work, tokens, self._budget)

    def logits(self, rows: Sequence[Sequence[int]], places: Sequence[Place]) -> torch.Tensor:
        """(places, vocabulary), from one pass."""
        return logits_at(self._model, places, None, self._trims, **padded_inputs(rows, self._pad, self._device))
