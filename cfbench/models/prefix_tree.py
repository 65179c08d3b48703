"""A prefix tree of tokens, through which a causal model computes once whatever its rows begin with in common.

A pass lays the new tokens end to end, without padding, and folds them into short blocks that the model takes for a
batch. Each block is handed the keys and values of its tokens' ancestors, also those that other blocks of the same pass
compute, and a mask lets a token see only its own. So attention costs about what it would in the plain rows.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from cfbench.models.batching import on_device, padded
from cfbench.models.heads import Place, logits_at

GAP = -(2**62)  # in place of an id: a token that nothing attends to. It keeps its position, and is never computed
ROOT = -1
SHORTEST_BLOCK = 16


class PrefixTree:
    """Nodes are numbered as they are added, so a path from the root ascends."""

    def __init__(self, model: Any, trim: bool) -> None:
        self._model = model
        self._trim = trim
        self._windows = _attention_windows(model.config)
        self._states = _States()
        self._nodes: list[tuple[int, int, int, int]] = []  # id, position, depth, the row of its pass that added it
        self._children: dict[tuple[int, int, int], int] = {}  # by parent, id and position
        self._last_path: list[int] = []

    def logits(
        self, rows: Sequence[Sequence[int]], places: Sequence[Place], vocabulary: torch.Tensor | None = None
    ) -> torch.Tensor:
        """(places, vocabulary), from one pass over the tokens that the tree lacks. No place may be a gap."""
        first = len(self._nodes)
        read_from = [len(row) for row in rows]
        for row, position in places:
            read_from[row] = min(read_from[row], position)
        try:
            paths = [self._add(row, number, read_from[number], first) for number, row in enumerate(rows)]
            nodes = [paths[row][position - rows[row][:position].count(GAP)] for row, position in places]
            length, inputs = self._inputs(paths, first)
            at = [divmod(node - first, length) for node in nodes]
            found = logits_at(self._model, at, vocabulary, self._trim, **inputs, cache=self._states, use_cache=True)
        except BaseException:
            self.keep_last_row(0)  # the new nodes have no states
            raise
        self._last_path = paths[-1]
        return found

    def keep_last_row(self, length: int) -> None:
        """Forget all but the last row's first `length` positions. Of sorted rows, later ones share no more."""
        path = [node for node in self._last_path if self._nodes[node][1] < length]
        self._nodes = [self._nodes[node] for node in path]
        self._children = {(depth - 1, id_, position): depth for id_, position, depth, _ in self._nodes}
        self._last_path = list(range(len(path)))
        self._states.keep(path)

    def _add(self, row: Sequence[int], number: int, read_from: int, first: int) -> list[int]:
        path: list[int] = []
        parent, children, nodes = ROOT, self._children, self._nodes
        for position, id_ in enumerate(row):
            if id_ != GAP:
                node = children.get((parent, id_, position))
                # An earlier pass left keys and values, but no logits.
                if node is None or (position >= read_from and node < first):
                    node = children[parent, id_, position] = len(nodes)
                    nodes.append((id_, position, len(path), number))
                path.append(node)
                parent = node
        return path

    def _inputs(self, paths: list[list[int]], first: int) -> tuple[int, dict[str, Any]]:
        """The length of a block, and the model's arguments for the nodes from `first` on."""
        new = len(self._nodes) - first
        wanted = max(SHORTEST_BLOCK, max(map(len, paths)) // 2)  # so that copying ancestors stays a small part
        length = math.ceil(new / math.ceil(new / wanted))
        # Copies of the last node fill the last block. They see what it sees, and the next pass overwrites them.
        own = np.arange(first, first + math.ceil(new / length) * length).clip(max=len(self._nodes) - 1)
        own = own.reshape(-1, length)
        lines, nodes = padded(paths, len(self._nodes)), np.array(self._nodes)
        ancestors = []
        for start, end in own[:, [0, -1]]:
            touched = lines[nodes[start, 3] : nodes[end, 3] + 1]
            ancestors.append(np.unique(touched[touched < start]))
        slots = np.arange(first, first + own.size).reshape(own.shape)
        keys = np.hstack([padded(ancestors, ROOT), np.where(slots == own, own, ROOT)])  # (blocks, keys)

        device = self._model.device
        ids, positions, _, rows = on_device(nodes[own], device).unbind(-1)  # each (blocks, length)
        _, key_positions, key_depths, _ = on_device(nodes[keys], device).unsqueeze(1).unbind(-1)  # (blocks, 1, keys)
        key_nodes = on_device(keys, device)
        on_path = on_device(lines, device)[rows.unsqueeze(-1), key_depths] == key_nodes.unsqueeze(1)
        distances = positions.unsqueeze(-1) - key_positions
        masks = {}
        for kind, window in self._windows.items():
            unseen = ~(on_path & (distances >= 0) & (distances < window)).unsqueeze(1)
            dtype = self._model.dtype
            masks[kind] = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, torch.finfo(dtype).min)
        self._states.expect(first, key_nodes.clamp(min=0))
        mask = masks if len(masks) > 1 else next(iter(masks.values()))
        return length, {"input_ids": ids.contiguous(), "position_ids": positions, "attention_mask": mask}


class _States(DynamicCache):
    """Each layer's keys and values by node. To the model it is a cache, which answers with each block's own past."""

    def __init__(self) -> None:
        super().__init__()
        self._pools: dict[tuple[int, int], torch.Tensor] = {}  # by layer and kind: (room for nodes, heads, width)
        self.expect(0, torch.empty(0))

    def expect(self, first: int, keys: torch.Tensor) -> None:
        """The next pass computes the nodes from `first` on, and its blocks attend to `keys` (blocks, keys)."""
        self._first, self._keys = first, keys

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> Any:
        return self._exchange((layer, 0), keys), self._exchange((layer, 1), values)

    def keep(self, nodes: list[int]) -> None:
        if not nodes:
            self._pools.clear()
        index = {device: on_device(nodes, device) for device in {pool.device for pool in self._pools.values()}}
        self._pools = {name: pool.detach().index_select(0, index[pool.device]) for name, pool in self._pools.items()}

    def _exchange(self, name: tuple[int, int], states: torch.Tensor) -> torch.Tensor:
        """(blocks, heads, keys, width) for the new nodes' (blocks, heads, length, width)."""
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
    """For each kind of layer, how far back it sees. A short trial would not reach a window's end."""
    window = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"])
    if not kinds <= {"full_attention", "sliding_attention"} or hasattr(config, "window_size"):
        raise NotImplementedError("it has layers of an unknown kind")
    return {kind: window if window and kind == "sliding_attention" else 2**62 for kind in kinds}
