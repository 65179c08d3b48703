"""Prefix sharing: a tree of tokens with which a causal model computes each common prefix of its rows only once.

Each node is one token, and each row is a path from the root. A pass lays the new nodes end to end, without padding, and
cuts them into short blocks, which the model treats as a batch. (These are blocks of tokens, not transformer blocks.)
Each block receives the keys and values of its tokens' ancestors, including those that other blocks compute in the same
pass. An attention mask then lets each token see only its own ancestors, so attention costs about as much as it would on
the original rows.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from cfbench.models.batching import on_device, padded
from cfbench.models.heads import TokenIndex, logits_at

# Used in place of a token id for a token that nothing attends to. It takes up a position but is never computed.
GAP = -(2**62)
ROOT = -1
SHORTEST_BLOCK = 16


class PrefixTree:
    """Computes a causal model's logits, and keeps the keys and values of all tokens for later calls.

    Nodes are numbered in the order in which they are added, so the numbers increase along any path from the root.
    """

    def __init__(self, model: Any, trim: bool) -> None:
        self._model = model
        self._trim = trim
        self._windows = _attention_windows(model.config)
        self._cache = _NodeCache()
        # For each node: its token id, position and depth, and the index of the row that added it within its pass.
        self._nodes: list[tuple[int, int, int, int]] = []
        self._children: dict[tuple[int, int, int], int] = {}  # (parent, token id, position) -> node
        self._last_path: list[int] = []

    def logits(
        self, rows: Sequence[Sequence[int]], places: Sequence[TokenIndex], vocabulary: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the logits at `places`, shape (places, vocabulary), from one pass over the tokens not yet in the tree.

        No place may point at a GAP.
        """
        first_new = len(self._nodes)
        read_from = [len(row) for row in rows]
        for row, position in places:
            read_from[row] = min(read_from[row], position)
        try:
            paths = [self._add(row, number, read_from[number], first_new) for number, row in enumerate(rows)]
            nodes = [paths[row][position - rows[row][:position].count(GAP)] for row, position in places]
            length, inputs = self._inputs(paths, first_new)
            block_places = [divmod(node - first_new, length) for node in nodes]
            logits = logits_at(
                self._model, block_places, vocabulary, self._trim, **inputs, cache=self._cache, use_cache=True
            )
        except BaseException:
            self.keep_last_row(0)  # the new nodes have no keys and values, so empty the tree
            raise
        self._last_path = paths[-1]
        return logits

    def keep_last_row(self, length: int) -> None:
        """Drop all nodes except the first `length` positions of the last row.

        If rows arrive in sorted order, later rows share no more than that with the earlier ones.
        """
        path = [node for node in self._last_path if self._nodes[node][1] < length]
        self._nodes = [self._nodes[node] for node in path]
        self._children = {(depth - 1, id_, position): depth for id_, position, depth, _ in self._nodes}
        self._last_path = list(range(len(path)))
        self._cache.keep(path)

    def _add(self, row: Sequence[int], row_index: int, read_from: int, first_new: int) -> list[int]:
        """Add the row's missing nodes and return its path. Logits will be read at positions from `read_from` on."""
        path: list[int] = []
        parent, children, nodes = ROOT, self._children, self._nodes
        for position, id_ in enumerate(row):
            if id_ != GAP:
                node = children.get((parent, id_, position))
                # A node from an earlier pass has keys and values but no logits, so reading it needs a new node.
                if node is None or (position >= read_from and node < first_new):
                    node = children[parent, id_, position] = len(nodes)
                    nodes.append((id_, position, len(path), row_index))
                path.append(node)
                parent = node
        return path

    def _inputs(self, paths: list[list[int]], first_new: int) -> tuple[int, dict[str, Any]]:
        """Return the block length, and the model's arguments for computing the nodes from `first_new` on."""
        new_count = len(self._nodes) - first_new
        target_length = max(SHORTEST_BLOCK, max(map(len, paths)) // 2)  # long blocks keep copying ancestors cheap
        length = math.ceil(new_count / math.ceil(new_count / target_length))
        # Copies of the last node fill the last block. They see what it sees, and the next pass overwrites them.
        block_nodes = np.arange(first_new, first_new + math.ceil(new_count / length) * length).clip(
            max=len(self._nodes) - 1
        )
        block_nodes = block_nodes.reshape(-1, length)
        path_array, nodes = padded(paths, len(self._nodes)), np.array(self._nodes)
        ancestors = []
        for start, end in block_nodes[:, [0, -1]]:
            touched = path_array[nodes[start, 3] : nodes[end, 3] + 1]
            ancestors.append(np.unique(touched[touched < start]))
        slots = np.arange(first_new, first_new + block_nodes.size).reshape(block_nodes.shape)
        keys = np.hstack([padded(ancestors, ROOT), np.where(slots == block_nodes, block_nodes, ROOT)])  # (blocks, keys)

        device = self._model.device
        ids, positions, _, rows = on_device(nodes[block_nodes], device).unbind(-1)  # each (blocks, length)
        _, key_positions, key_depths, _ = on_device(nodes[keys], device).unsqueeze(1).unbind(-1)  # (blocks, 1, keys)
        key_nodes = on_device(keys, device)
        on_path = on_device(path_array, device)[rows.unsqueeze(-1), key_depths] == key_nodes.unsqueeze(1)
        distances = positions.unsqueeze(-1) - key_positions
        masks = {}
        for kind, window in self._windows.items():
            is_hidden = ~(on_path & (distances >= 0) & (distances < window)).unsqueeze(1)
            dtype = self._model.dtype
            masks[kind] = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, torch.finfo(dtype).min)
        self._cache.expect(first_new, key_nodes.clamp(min=0))
        mask = masks if len(masks) > 1 else next(iter(masks.values()))
        return length, {"input_ids": ids.contiguous(), "position_ids": positions, "attention_mask": mask}


class _NodeCache(DynamicCache):
    """Stores each layer's keys and values by node.

    The model uses it as an ordinary key-value cache, and gets back the keys and values that each block attends to.
    """

    def __init__(self) -> None:
        super().__init__()
        # (layer, 0 for keys or 1 for values) -> a tensor of shape (capacity in nodes, heads, width)
        self._pools: dict[tuple[int, int], torch.Tensor] = {}
        self.expect(0, torch.empty(0))

    def expect(self, first: int, keys: torch.Tensor) -> None:
        """Prepare for a pass that computes the nodes from `first` on.

        `keys`, of shape (blocks, keys), lists the nodes that each block attends to.
        """
        self._first, self._keys = first, keys

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> Any:
        return self._exchange((layer, 0), keys), self._exchange((layer, 1), values)

    def keep(self, nodes: list[int]) -> None:
        """Keep only these nodes, renumbered from 0."""
        if not nodes:
            self._pools.clear()
        index = {device: on_device(nodes, device) for device in {pool.device for pool in self._pools.values()}}
        self._pools = {name: pool.detach().index_select(0, index[pool.device]) for name, pool in self._pools.items()}

    def _exchange(self, name: tuple[int, int], states: torch.Tensor) -> torch.Tensor:
        """Store the new nodes' states, and return the states that each block attends to.

        The input has shape (blocks, heads, length, width), and the result (blocks, heads, keys, width).
        """
        new = states.transpose(1, 2).flatten(0, 1)
        first, end = self._first, self._first + len(new)
        pool = self._pools.get(name, new[:0])
        if len(pool) < end:
            earlier, pool = pool[:first], new.new_empty(max(end, 2 * first), *new.shape[1:])
            pool[:first] = earlier
        pool[first:end] = new
        self._pools[name] = pool
        keys = self._keys.to(pool.device)
        return pool.index_select(0, keys.flatten()).unflatten(0, keys.shape).transpose(1, 2)


def _attention_windows(config: Any) -> dict[str, int]:
    """Return how many tokens back each kind of attention layer sees.

    This is read from the configuration, because a short probe would not reach the end of a sliding window.
    """
    window = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"])
    if not kinds <= {"full_attention", "sliding_attention"} or hasattr(config, "window_size"):
        raise NotImplementedError("it has layers of an unknown kind")
    return {kind: window if window and kind == "sliding_attention" else 2**62 for kind in kinds}
