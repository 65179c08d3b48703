"""Asking a causal model about rows of tokens: through a prefix tree where that gives the plain path's answers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from cfbench.console import warn
from cfbench.errors import brief
from cfbench.models.batching import is_out_of_memory, padded_inputs
from cfbench.models.heads import Place, can_trim, logits_at
from cfbench.models.tree import GAP, TokenTree

TRIAL_TEXT = "The film opens on a quiet street, where two old friends meet again and talk until the sun comes up."
# Of the logits' spread. In half precision any two ways of adding up differ by several percent.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.15, torch.float16: 0.03}


class PlainReader:
    """Computes every row in full. It answers as a `TokenTree` does."""

    def __init__(self, model: Any, trim: bool = False) -> None:
        self._model = model
        self._trim = trim

    def logits(
        self,
        rows: Sequence[Sequence[int]],
        places: Sequence[Place],
        vocabulary: torch.Tensor | None = None,
        attention: Sequence[Sequence[int]] = (),
    ) -> torch.Tensor:
        ids = [[0 if id_ == GAP else id_ for id_ in row] for row in rows]
        attention = attention or [[id_ != GAP for id_ in row] for row in rows]
        inputs = padded_inputs(ids, 0, self._model.device, attention)
        return logits_at(self._model, places, vocabulary, self._trim, **inputs, use_cache=False)


Reader = PlainReader | TokenTree


class Readers:
    """The ways to read one model. Caches go wrong on some architectures, so each model is checked."""

    def __init__(self, model: Any, tokenizer: Any, window: int) -> None:
        ids = tokenizer(TRIAL_TEXT, verbose=False)["input_ids"][: min(24, window)]
        trim = can_trim(model, ids[:4], 3)
        self.plain = PlainReader(model, trim)
        self._tree = partial(TokenTree, model, trim)
        problem = self._problem(ids, TOLERANCES[model.dtype])
        self.shares = not problem
        if problem:
            name = model.name_or_path or "This model"
            warn(f"{name} can't share the beginnings of texts ({problem}). Each is computed in full, which is slower.")

    def fastest(self) -> Reader:
        return self._tree() if self.shares else self.plain

    @torch.no_grad()
    def _problem(self, ids: list[int], tolerance: float) -> str:
        """Two passes, with rows that part at different places, one of them over a long gap."""
        third = len(ids) // 3
        start, end = ids[:third], ids[2 * third :]
        rows = [start + [GAP] * third + end, start + end, ids, ids[: 2 * third] + ids[1:third]]
        plain = _centred(self.plain, rows)
        try:
            tree = self._tree()
            shared = torch.cat([_centred(tree, rows[:3]), _centred(tree, rows[3:])])
        except Exception as error:  # a model with another kind of cache can fail in any way
            if is_out_of_memory(error):
                raise
            return brief(error)
        errors, spreads = (shared - plain).norm(dim=1), plain.norm(dim=1)
        # Misplacing the tokens after a gap can hide in half precision's tolerance, so set it against closing the gap.
        closing = max((found[0] - found[1]).norm() for found in (plain, shared))
        agrees = (errors <= tolerance * spreads).all() and errors[0] <= 0.7 * closing + 1e-4 * spreads[0]
        return "" if agrees else "its scores differ"


def _centred(reader: Reader, rows: list[list[int]]) -> torch.Tensor:
    logits = reader.logits(rows, [(i, len(row) - 1) for i, row in enumerate(rows)])
    return logits - logits.mean(dim=1, keepdim=True)
