"""Feeding a model embeddings that its vocabulary lacks: stand-ins, and the points where gradients are taken."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from cfbench.errors import UserError
from cfbench.models.batching import on_device
from cfbench.models.tokens import special_ids
from cfbench.predictors.stand_ins import DRAWN, MEAN, choose_stand_ins, stand_in_embeddings

FIRST_PATCH = min(MEAN, DRAWN) - 1  # the id of the first vector given to `feeding`; the others count down from it


class Feeder:
    """The model always gets ids. Those below zero are swapped for vectors as they leave the embedding layer.

    With `inputs_embeds`, RoBERTa would number positions differently and a decoder's classification head could not
    find the last token.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._layer = model.get_input_embeddings()
        vocabulary_size = min(len(tokenizer), len(self._layer.weight))
        self.stand_ins = choose_stand_ins(tokenizer, vocabulary_size)
        vectors = stand_in_embeddings(self._layer, vocabulary_size)
        self._vectors = torch.stack([vectors[id_] for id_ in range(-1, FIRST_PATCH, -1)])
        self.pad: int = getattr(model.config, "pad_token_id", None) or 0
        self._ordinary = min(set(range(vocabulary_size)) - special_ids(tokenizer) - {self.pad})
        self.works = True  # the predictor checks that when it loads

    def require_working(self) -> None:
        if not self.works:
            raise UserError(
                f"A {self._model.config.model_type} model can't be given vectors in place of tokens, which gradient "
                "methods and stand-in embeddings need. Use methods that only ask for scores, such as erasure, "
                "with an editor or --strategy erase."
            )

    def embed(self, ids: Sequence[int]) -> torch.Tensor:
        """(tokens, width)"""
        tensor = on_device(ids, self._vectors.device)
        return _swapped(self._layer(tensor.clamp(min=0)), tensor, self._vectors)

    @contextmanager
    def feeding(self, patches: torch.Tensor | None = None) -> Iterator[None]:
        """Inside this block the model takes the stand-ins' ids, and those of `patches` (vectors, width)."""
        if patches is None and not self.works:
            yield
            return
        self.require_working()
        vectors = self._vectors if patches is None else torch.cat([self._vectors, patches])
        given: list[torch.Tensor] = []

        def hide(_model: Any, arguments: Any, named: dict[str, Any]) -> Any:
            given[:] = [named["input_ids"]]
            return arguments, named | {"input_ids": given[0].masked_fill(given[0] < 0, self._ordinary)}

        def swap(_layer: Any, _arguments: Any, embeddings: torch.Tensor) -> torch.Tensor:
            extra = embeddings.shape[1] - given[0].shape[1]  # Longformer and BigBird pad their input themselves
            return _swapped(embeddings, F.pad(given[0], (0, extra)) if extra else given[0], vectors)

        with self._model.register_forward_pre_hook(hide, with_kwargs=True), self._layer.register_forward_hook(swap):
            yield


def _swapped(embeddings: torch.Tensor, ids: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    return torch.where((ids < 0).unsqueeze(-1), F.embedding((-1 - ids).clamp(min=0), vectors), embeddings)
