"""Running a language model's output layer only where its answer is wanted."""

from typing import Any

import torch
import torch.nn.functional as F


def linear_in_float32(layer: Any, hidden: torch.Tensor, outputs: torch.Tensor | slice = slice(None)) -> torch.Tensor:
    """In bfloat16 a logit near 20 moves in steps of 0.125, which would round small effects on the margin to zero."""
    bias = None if layer.bias is None else layer.bias[outputs].float()
    return F.linear(hidden.float(), layer.weight[outputs].float(), bias)


def logits_at(
    model: Any, rows: torch.Tensor, positions: torch.Tensor, vocabulary: torch.Tensor | None = None, **inputs: Any
) -> torch.Tensor:
    """(places, vocabulary): the model's logits at the places (rows[i], positions[i]), in float32.

    The output layer is narrowed for the length of one ordinary forward pass, so whatever an architecture does
    before or after that layer (Gemma 2 caps its logits, Cohere scales them) still happens.
    """
    head = model.get_output_embeddings()
    whole = head.forward

    def narrowed(hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden[rows, positions].unsqueeze(0)
        if vocabulary is None:
            return whole(hidden)
        return linear_in_float32(head, hidden, vocabulary)

    patched_before = "forward" in vars(head)
    head.forward = narrowed
    try:
        return model(**inputs).logits[0].float()
    finally:
        if patched_before:
            head.forward = whole
        else:
            del head.forward
