"""Readers: objects that compute a language model's logits at chosen positions of a batch of token rows.

A reader has one method, `logits(rows, places, vocabulary)`. There are two kinds. A PlainReader computes every row in
full, and works for causal and masked models. A PrefixTree computes shared prefixes once, and works for most causal
models. `Readers` checks both on a causal model and chooses between them.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from cfbench.core.console import warn
from cfbench.core.errors import brief
from cfbench.models import probing
from cfbench.models.batching import is_out_of_memory, on_device, padded_inputs
from cfbench.models.heads import TokenIndex, can_trim, logits_at
from cfbench.models.prefix_tree import GAP, PrefixTree
from cfbench.models.probing import BATCHING, NARROW_OUTPUT, NO_MASK, PADDING, TRIMMING

# The largest error that prefix sharing may cause, relative to the norm of the centred logits. In half precision,
# summing in a different order can change a result by several percent.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.15, torch.float16: 0.03}
# Architectures whose sliding windows the tree is tested with, on rows longer than the window.
TESTED_WINDOWS = frozenset({"mistral", "gemma2", "gemma3_text"})


class PlainReader:
    """A reader that computes every row in full, with the given optimisations (see probing.py)."""

    def __init__(self, model: Any, optimisations: frozenset[str], pad: int = 0, **arguments: Any) -> None:
        self._model, self.optimisations, self._pad, self._arguments = model, optimisations, pad, arguments

    def logits(
        self,
        rows: Sequence[Sequence[int]],
        places: Sequence[TokenIndex],
        vocabulary: torch.Tensor | None = None,
        attention: Sequence[Sequence[int]] = (),
    ) -> torch.Tensor:
        """Return the logits at `places`, with shape (places, vocabulary)."""
        ids = [[self._pad if id_ == GAP else id_ for id_ in row] for row in rows]
        attention = attention or [[id_ != GAP for id_ in row] for row in rows]
        if self.optimisations >= {BATCHING, PADDING}:
            return self._one_pass(ids, attention, places, vocabulary)
        by_place: dict[TokenIndex, torch.Tensor] = {}
        for row in dict.fromkeys(row for row, _ in places):
            row_places = [place for place in places if place[0] == row]
            logits = self._one_pass(
                [ids[row]], [attention[row]], [(0, position) for _, position in row_places], vocabulary
            )
            by_place.update(zip(row_places, logits, strict=True))
        return torch.stack([by_place[place] for place in places])

    def _one_pass(
        self,
        ids: Sequence[Sequence[int]],
        attention: Sequence[Sequence[int]],
        places: Sequence[TokenIndex],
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
    """Return a PlainReader with the optimisations that reproduce the plain pass's logits on these probe rows.

    The first two rows must be equally long, so that a batch without padding is checked too.
    """
    places = [(number, position) for number, row in enumerate(rows) for position in (1, len(row) - 1)]
    plain = [probing.plain_logits(model, row) for row in rows]
    expected = torch.stack([plain[row][position] for row, position in places])

    def works(optimisations: frozenset[str]) -> bool:
        reader = PlainReader(model, optimisations, pad, **arguments)
        return probing.agrees(partial(reader.logits, rows, places), expected, model.dtype) and probing.agrees(
            partial(reader.logits, rows[:2], places[:4]), expected[:4], model.dtype
        )

    candidates = [NARROW_OUTPUT, BATCHING, NO_MASK]
    if model.config.model_type not in probing.SEES_PADDING:
        candidates.append(PADDING)
    if can_trim(model, rows[0][:4], 1):
        candidates.append(TRIMMING)
    return PlainReader(model, probing.usable(candidates, works), pad, **arguments)


Reader = PlainReader | PrefixTree


class Readers:
    """The readers of one causal model, each checked against the plain pass.

    `plain` is always available. `shares_prefixes` says whether the model also works with a prefix tree.
    """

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
        self.shares_prefixes, self._longest_shared = not problem, _longest_shared_row(model.config)
        if problem:
            name = model.name_or_path or "This model"
            warn(f"{name} can't use prefix sharing ({problem}). Each text is computed in full, which is slower.")

    def shares_rows_of(self, tokens: int) -> bool:
        """Return whether rows of this many tokens can go through a prefix tree."""
        return self.shares_prefixes and tokens <= self._longest_shared

    def fastest(self, longest_row: int) -> Reader:
        """Return a new, empty prefix tree if rows of this length allow one, and otherwise the plain reader."""
        return self._tree() if self.shares_rows_of(longest_row) else self.plain

    @torch.no_grad()
    def _problem(self, ids: list[int], tolerance: float) -> str:
        """Return why the prefix tree doesn't work for this model, or "" if it does.

        The check takes two passes over rows that diverge at different positions. One row contains a long gap.
        """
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
        errors, norms = (shared - plain).norm(dim=1), plain.norm(dim=1)
        # Wrong positions after a gap could pass within half precision's tolerance. So the first row's error must also
        # be clearly smaller than the effect of closing the gap, which is the difference between the first two rows.
        gap_effect = max((logits[0] - logits[1]).norm() for logits in (plain, shared))
        agrees = (errors <= tolerance * norms).all() and errors[0] <= 0.7 * gap_effect + 1e-4 * norms[0]
        return "" if agrees else "its scores differ"


def _longest_shared_row(config: Any) -> int:
    """Return the longest row that may go through a prefix tree.

    Some models compute differently beyond a length that no probe reaches, so longer rows use the plain reader.
    """
    limits = [None if config.model_type in TESTED_WINDOWS else getattr(config, "sliding_window", None)]
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        limits.append(rope.get("original_max_position_embeddings"))
    return min(filter(None, limits), default=sys.maxsize)


def _centred(reader: Reader, rows: list[list[int]]) -> torch.Tensor:
    """Return the logits at each row's last position, minus their mean."""
    logits = reader.logits(rows, [(i, len(row) - 1) for i, row in enumerate(rows)])
    return logits - logits.mean(dim=1, keepdim=True)
