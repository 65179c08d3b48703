"""Top-p sampling from given seeds, so that no batch or process changes a draw, and rounding seldom does."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from cfbench.models.batching import on_device

TRIES = 8  # at top-p 0.95, all of them fail once in 25 billion draws


def new_seeds(rng: np.random.Generator, draws: int) -> np.ndarray:
    """(draws, 8): 256 bits for each."""
    return rng.integers(2**32, size=(draws, 8), dtype=np.uint32)


def draw_tokens(probabilities: torch.Tensor, seeds: Sequence[np.ndarray], top_p: float) -> torch.Tensor:
    """(rows,) from `probabilities` (rows, vocabulary) and a seed for each row. A `top_p` of 0 is greedy.

    The nucleus is the fewest likeliest tokens that reach `top_p`. Drawing from all tokens until one lies in it spares
    sorting the vocabulary. Where no try does, the likeliest token is taken.
    """
    chosen = probabilities.argmax(-1)
    if top_p:
        is_open = torch.ones_like(chosen, dtype=torch.bool)
        for token in _tries(probabilities, seeds).T:
            own = probabilities.gather(1, token[:, None])
            likelier = (probabilities * (probabilities > own)).sum(-1)
            fits = is_open & (likelier < top_p) & (own[:, 0] > 0)
            chosen, is_open = torch.where(fits, token, chosen), is_open & ~fits
            if chosen.is_cpu and not is_open.any():  # asking a GPU would wait for it
                break
    return chosen


def _tries(probabilities: torch.Tensor, seeds: Sequence[np.ndarray]) -> torch.Tensor:
    """(rows, TRIES), by halving the vocabulary again and again, with a new random number each time.

    One number on the cumulative sum would be simpler, but rounding shifts all its thousands of borders, and here only
    those along one path.
    """
    size = probabilities.shape[1]
    depth = (size - 1).bit_length()
    levels = [F.pad(probabilities, (0, 2**depth - size))]  # the tokens, their pairs' sums, and so on up to the halves'
    while levels[-1].shape[1] > 2:
        levels.append(levels[-1][:, ::2] + levels[-1][:, 1::2])
    uniforms = np.stack([np.random.default_rng(seed).random((depth, TRIES), np.float32) for seed in seeds], axis=1)
    node = torch.zeros(len(seeds), TRIES, dtype=torch.long, device=probabilities.device)
    for sums, uniform in zip(levels[::-1], on_device(torch.from_numpy(uniforms), node.device), strict=True):
        left, right = sums.gather(1, 2 * node), sums.gather(1, 2 * node + 1)
        node = 2 * node + (uniform * (left + right) < right)
    return node
