"""Asking a causal model about rows of tokens: through a prefix tree where that gives the plain path's answers."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from cfbench.core.console import warn
from cfbench.core.errors import brief
from cfbench.models import probing
from cfbench.models.batching import is_out_of_memory, on_device, padded_inputs
from cfbench.models.heads import Place, can_trim, logits_at
from cfbench.models.prefix_tree import GAP, PrefixTree
from cfbench.models.probing import BATCHING, NARROW_OUTPUT, NO_MASK, PADDING, TRIMMING

# Of the logits' spread. In half precision any two ways of adding up differ by several percent.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.15, torch.float16: 0.03}
# Architectures whose sliding windows the tree is tested with, on rows longer than the window.
TESTED_WINDOWS = frozenset({"mistral", "gemma2", "gemma3_text"})


class PlainReader:
    """A language model that computes every row in full, with the given optimisations (see probing.py)."""

    def __init__(self, model: Any, optimisations: frozenset[str], pad: int = 0, **arguments: Any) -> None:
        self._model, self.optimisations, self._pad, self._arguments = model, optimisations, pad, arguments

    def logits(
        self,
        rows: Sequence[Sequence[int]],
        places: Sequence[Place],
        vocabulary: torch.Tensor | None = None,
        attention: Sequence[Sequence[int]] = (),
    ) -> torch.Tensor:
        """(places, vocabulary)"""
        ids = [[self._pad if id_ == GAP else id_ for id_ in row] for row in rows]
        attention = attention or [[id_ != GAP for id_ in row] for row in rows]
        if self.optimisations >= {BATCHING, PADDING}:
            return self._one_pass(ids, attention, places, vocabulary)
        found: dict[Place, torch.Tensor] = {}
        for row in dict.fromkeys(row for row, _ in places):
            own = [place for place in places if place[0] == row]
            logits = self._one_pass([ids[row]], [attention[row]], [(0, position) for _, position in own], vocabulary)
            found.update(zip(own, logits, strict=True))
        return torch.stack([found[place] for place in places])

    def _one_pass(
        self,
        ids: Sequence[Sequence[int]],
        attention: Sequence[Sequence[int]],
        places: Sequence[Place],
        vocabulary: torch.Tensor | None,
    ) -> torch.Tensor:
        model, optimisations = self._model, self.optimisations
        inputs = self._arguments.copy()
        inputs.update(padded_inputs(ids, self._pad, model.device, attention, NO_MASK in optimisations))
        if NARROW_OUTPUT in optimisations:
            return logits_at(model, places, vocabulary, TRIMMING in optimisations, **inputs)
        rows, positions = on_device(places, model.device).T
        logits = model(**inputs).logits[rows, positions].float()
        return logits if vocabulary is None else logits[:, vocabulary]


@torch.no_grad()
def checked_reader(model: Any, rows: Sequence[list[int]], pad: int = 0, **arguments: Any) -> PlainReader:
    """A reader with those optimisations that give the plain logits on these rows. The first two are equally long."""
    places = [(number, position) for number, row in enumerate(rows) for position in (1, len(row) - 1)]
    plain = [probing.plain_logits(model, row) for row in rows]
    expected = torch.stack([plain[row][position] for row, position in places])

    def works(optimisations: frozenset[str]) -> bool:
        reader = PlainReader(model, optimisations, pad, **arguments)
        return probing.agrees(partial(reader.logits, rows, places), expected, model.dtype) and probing.agrees(
            partial(reader.logits, rows[:2], places[:4]), expected[:4], model.dtype
        )

    candidates = [NARROW_OUTPUT, BATCHING, NO_MASK]
    candidates += [PADDING] if model.config.model_type not in probing.SEES_PADDING else []
    candidates += [TRIMMING] if can_trim(model, rows[0][:4], 1) else []
    return PlainReader(model, probing.usable(candidates, works), pad, **arguments)


Reader = PlainReader | PrefixTree


class Readers:
    """The ways to read one causal model. Each is checked against the plain pass."""

    def __init__(self, model: Any, tokenizer: Any, window: int) -> None:
        ids = tokenizer(probing.PROBE_TEXT, verbose=False)["input_ids"][: min(24, window)]
        half = len(ids) // 2
        other_end = ids[:half] + ids[: half - 1 : -1]
        with probing.refusing_failures(model), torch.no_grad():
            first, second = (probing.plain_logits(model, row)[:half] for row in (ids, other_end))
            if first.isfinite().all() and not probing.agrees(lambda: first, second, model.dtype):
                raise probing.unsupported(model, "its tokens see later ones, so it is not a causal language model")
            self.plain = checked_reader(model, [ids, other_end, ids[:3]], use_cache=False)
            self._tree = partial(PrefixTree, model, TRIMMING in self.plain.optimisations)
            problem = self._problem(ids, TOLERANCES[model.dtype])
        self.shares, self._longest_shared = not problem, _longest_shared_row(model.config)
        if problem:
            name = model.name_or_path or "This model"
            warn(f"{name} can't share the beginnings of texts ({problem}). Each is computed in full, which is slower.")

    def shares_rows_of(self, tokens: int) -> bool:
        return self.shares and tokens <= self._longest_shared

    def fastest(self, longest_row: int) -> Reader:
        return self._tree() if self.shares_rows_of(longest_row) else self.plain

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


def _longest_shared_row(config: Any) -> int:
    """Some models compute differently beyond a length that no probe reaches, so longer rows take the plain path."""
    limits = [None if config.model_type in TESTED_WINDOWS else getattr(config, "sliding_window", None)]
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        limits.append(rope.get("original_max_position_embeddings"))
    return min(filter(None, limits), default=sys.maxsize)


def _centred(reader: Reader, rows: list[list[int]]) -> torch.Tensor:
    logits = reader.logits(rows, [(i, len(row) - 1) for i, row in enumerate(rows)])
    return logits - logits.mean(dim=1, keepdim=True)
