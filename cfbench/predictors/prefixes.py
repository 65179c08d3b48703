"""Computing once what the rows of a causal model's batch begin with."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from cfbench.models.tokens import common_prefix_length
from cfbench.predictors.encoding import Row
from cfbench.predictors.feeding import Feeder

# A pass over a few tokens of one row reads all the weights, and costs about as much as this many tokens in a batch.
MIN_SAVED_TOKENS = 32


def shared_length(first: Row, second: Row) -> int:
    return min(common_prefix_length(first.ids, second.ids), common_prefix_length(first.attention, second.attention))


def first_tokens(row: Row, length: int) -> Row:
    return Row(*(part[:length] for part in row))


class PrefixCache:
    """The keys and values of one prefix: the prompt's opening, and past it what the last batch had in common.

    Rows come sorted, so one batch's prefix mostly continues the one before.
    """

    def __init__(self, model: Any, feeder: Feeder, opening: Row) -> None:
        self._model = model
        self._feeder = feeder
        self.opening_length = len(opening.ids)
        self._held = first_tokens(opening, 0)
        self._layers: list[tuple[torch.Tensor, torch.Tensor]] = []  # each (1, heads, held tokens, head width)
        if opening.ids:
            self._hold(opening, 0)

    def past(self, rows: Sequence[Row], at_most: int) -> tuple[Any, int]:
        """A cache for these rows, and how many of their first tokens it covers."""
        prefix = first_tokens(rows[0], min(at_most, *(shared_length(rows[0], row) for row in rows)))
        covered = shared_length(prefix, self._held)
        if (len(prefix.ids) - covered) * (len(rows) - 1) >= MIN_SAVED_TOKENS:
            self._hold(prefix, covered)
            covered = len(prefix.ids)
        return (self._cache(covered, len(rows)) if covered else None), covered

    def forget(self) -> None:
        """Drop all but the opening."""
        self._held = first_tokens(self._held, self.opening_length)

    @torch.no_grad()
    def _hold(self, prefix: Row, covered: int) -> None:
        cache = self._cache(covered, 1)
        with self._feeder.inputs([prefix], skip=covered) as inputs:
            self._model.base_model(**inputs, cache=cache, use_cache=True)
        self._held, self._layers = prefix, [(layer.keys, layer.values) for layer in cache.layers]

    def _cache(self, length: int, rows: int) -> Any:
        # Without a config every layer keeps all its tokens; sliding windows are left to the attention mask.
        cache = DynamicCache()
        for index, states in enumerate(self._layers if length else []):
            keys, values = (state[:, :, :length].expand(rows, -1, -1, -1) for state in states)
            cache.update(keys, values, index)
        return cache
