"""Asking a masked language model about masks, for editors and generators alike."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from cfbench.editors.formats import MaskedFormat
from cfbench.models import probing
from cfbench.models.batching import map_by_length
from cfbench.models.hardware import Hardware
from cfbench.models.heads import Place, trimmable_projections, trimmed
from cfbench.models.reading import checked_reader

T = TypeVar("T")
R = TypeVar("R")


class MaskedModel:
    def __init__(self, model: Any, form: MaskedFormat, hardware: Hardware) -> None:
        self._model, self._budget = model, hardware.budget("forward")
        words = [token.id for token in form.tokens(probing.PROBE_TEXT)][: min(16, form.window - 1)]
        rows = [form.row(text, 0)[0] for text in ([*words, form.mask], [form.mask, *words], [form.mask] * 2)]
        with probing.refusing_failures(model):
            self._reader = checked_reader(model, rows, form.tokenizer.pad_token_id or 0)
        one_trimmed_pass = self._reader.optimisations >= {probing.BATCHING, probing.PADDING, probing.TRIMMING}
        self._projections = trimmable_projections(model, rows[-1], 1) if one_trimmed_pass else []

    def in_batches(self, run: Callable[[list[T]], Sequence[R]], work: Sequence[T], tokens: Sequence[int]) -> list[R]:
        return map_by_length(run, work, tokens, self._budget)

    def logits(self, rows: Sequence[Sequence[int]], places: Sequence[Place]) -> torch.Tensor:
        """(places, vocabulary)"""
        with ExitStack() as stack:
            for part in self._projections:
                stack.enter_context(trimmed(self._model, places, part=part))
            return self._reader.logits(rows, places)
