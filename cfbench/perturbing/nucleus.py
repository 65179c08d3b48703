"""Top-p sampling from given uniform numbers, so that no batch or process changes a draw."""

import torch

TRIES = 8  # at top-p 0.95, all of them fail once in 25 billion draws


def draw_tokens(probabilities: torch.Tensor, uniforms: torch.Tensor, top_p: float) -> torch.Tensor:
    """(rows,) from `probabilities` (rows, vocabulary) and `uniforms` (rows, TRIES). A `top_p` of 0 is greedy.

    The nucleus is the fewest likeliest tokens that reach `top_p`. Drawing from all tokens until one lies in it spares
    sorting the vocabulary. Where no try does, the likeliest token is taken.
    """
    chosen = probabilities.argmax(-1)
    if top_p:
        totals = probabilities.cumsum(-1)
        tried = torch.searchsorted(totals, uniforms * totals[:, -1:], right=True).clamp(max=totals.shape[1] - 1)
        is_open = torch.ones_like(chosen, dtype=torch.bool)
        for token in tried.T:
            own = probabilities.gather(1, token[:, None])
            likelier = (probabilities * (probabilities > own)).sum(-1)
            fits = is_open & (likelier < top_p) & (own[:, 0] > 0)
            chosen, is_open = torch.where(fits, token, chosen), is_open & ~fits
            if chosen.is_cpu and not is_open.any():  # asking a GPU would wait for it
                break
    return chosen
