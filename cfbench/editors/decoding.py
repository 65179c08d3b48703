"""Stepping a causal editor through many texts at once, each under one or two labels."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from cfbench.models.batching import padded, padding_mask
from cfbench.models.heads import logits_at


class Decoder:
    """The rows are the first text's views, then the second's, and so on. All views of a text get the same tokens."""

    def __init__(self, model: Any, views: int) -> None:
        self._model = model
        self._views = views
        self._device = model.device
        self._cache = DynamicCache()
        self._mask = torch.empty(0)

    def start(self, rows: Sequence[Sequence[int]]) -> torch.Tensor:
        """(texts, views, vocabulary): log-probabilities of the token after each row."""
        self._mask = padding_mask(rows, self._device, left=True)
        return self._run(padded(rows, 0, self._device, left=True), range(len(rows) // self._views))

    def step(self, tokens: Sequence[int], wanted: Sequence[int]) -> torch.Tensor:
        """Feed each text one token. (wanted texts, views, vocabulary)"""
        ids = torch.tensor(tokens, device=self._device).repeat_interleave(self._views).unsqueeze(1)
        self._mask = torch.cat([self._mask, torch.ones_like(ids)], dim=1)
        return self._run(ids, wanted)

    def retract(self, texts: Sequence[int]) -> None:
        """Take back these texts' last token. It stays in the cache, unseen and without a position."""
        self._mask[self._rows(texts), -1] = 0

    def keep(self, texts: Sequence[int]) -> None:
        """Go on with these texts only. One named twice is copied."""
        rows = self._rows(texts)
        self._mask = self._mask[rows]
        self._cache.batch_select_indices(rows)

    def _rows(self, texts: Sequence[int]) -> torch.Tensor:
        rows = [text * self._views + view for text in texts for view in range(self._views)]
        return torch.tensor(rows, dtype=torch.long, device=self._device)

    def _run(self, ids: torch.Tensor, wanted: Sequence[int]) -> torch.Tensor:
        rows = self._rows(wanted)
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]  # the padding is on the left
        inputs = {"input_ids": ids, "attention_mask": self._mask, "position_ids": positions}
        logits = logits_at(self._model, rows, torch.full_like(rows, -1), **inputs, cache=self._cache, use_cache=True)
        return logits.log_softmax(-1).view(len(wanted), self._views, logits.shape[-1]).cpu()
