"""Turning rows into a model's inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from cfbench.models.batching import padded
from cfbench.models.loading import takes_token_types
from cfbench.models.tokens import special_ids
from cfbench.predictors.encoding import Row
from cfbench.predictors.stand_ins import choose_stand_ins, stand_in_embeddings


class Patch(NamedTuple):
    """Embeddings that take the place of a row's own."""

    positions: list[int]
    vectors: torch.Tensor  # (positions, width)


class Feeder:
    """Always feeds ids, and swaps embeddings as they leave the embedding layer.

    With `inputs_embeds`, RoBERTa would number positions differently and a decoder's classification head could not
    find the last token. Padding is on the right, so no model needs position ids.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._layer = model.get_input_embeddings()
        self._device = model.device
        vocabulary_size = min(len(tokenizer), len(self._layer.weight))
        self.stand_ins = choose_stand_ins(tokenizer, vocabulary_size)
        self._vectors = stand_in_embeddings(self._layer, vocabulary_size)
        self._pad = getattr(model.config, "pad_token_id", None) or 0
        self._ordinary = min(set(range(vocabulary_size)) - special_ids(tokenizer) - {self._pad})
        self._has_types = takes_token_types(model, tokenizer)

    def embed(self, ids: Sequence[int]) -> torch.Tensor:
        """(tokens, width)"""
        tensor = torch.tensor(ids, device=self._device)
        return self._with_stand_ins(self._layer(tensor.clamp(min=0)), tensor)

    @contextmanager
    def inputs(
        self, rows: Sequence[Row], patches: Sequence[Patch] = (), skip: int = 0
    ) -> Iterator[dict[str, torch.Tensor]]:
        """The arguments for one forward pass inside this block. The first `skip` tokens are in a cache already."""
        ids = padded([row.ids[skip:] for row in rows], self._pad, self._device)
        inputs = {
            "input_ids": ids.masked_fill(ids < 0, self._ordinary),
            "attention_mask": padded([row.attention for row in rows], 0, self._device),
        }
        if self._has_types:
            inputs["token_type_ids"] = padded([row.types for row in rows], 0, self._device)

        def swap(_layer: Any, _arguments: Any, embeddings: torch.Tensor) -> torch.Tensor:
            embeddings = self._with_stand_ins(embeddings, ids)
            for i, patch in enumerate(patches):
                embeddings[i, [position - skip for position in patch.positions]] = patch.vectors
            return embeddings

        with self._layer.register_forward_hook(swap):
            yield inputs

    def _with_stand_ins(self, embeddings: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        for id_, vector in self._vectors.items():
            embeddings = torch.where((ids == id_).unsqueeze(-1), vector, embeddings)
        return embeddings
