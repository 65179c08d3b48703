"""Running a model's last layers only where its answer is read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from cfbench.models.batching import on_device

Place = tuple[int, int]  # row, position


def linear_in_float32(layer: Any, hidden: torch.Tensor, outputs: torch.Tensor | slice = slice(None)) -> torch.Tensor:
    """In bfloat16 a logit near 20 moves in steps of 0.125, which would round small effects on the margin to zero."""
    bias = None if layer.bias is None else layer.bias[outputs].float()
    return F.linear(hidden.float(), layer.weight[outputs].float(), bias)


def logits_at(
    model: Any, places: Sequence[Place], vocabulary: torch.Tensor | None = None, trim: bool = False, **inputs: Any
) -> torch.Tensor:
    """(places, vocabulary): a language model's logits at these places, in float32.

    The output layer is narrowed for the length of one ordinary forward pass, so whatever an architecture does
    before or after that layer (Gemma 2 caps its logits, Cohere scales them) still happens.
    """
    head = model.get_output_embeddings()
    whole = head.forward
    rows, positions = on_device(places, inputs["input_ids"].device).T

    def narrowed(hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden[rows, positions].unsqueeze(0)
        return whole(hidden) if vocabulary is None else linear_in_float32(head, hidden, vocabulary)

    with ExitStack() as stack:
        stack.enter_context(replaced(head, "forward", narrowed))
        if trim:
            stack.enter_context(trimmed(model, places))
        return model(**inputs).logits[0].float()


def blocks(model: Any) -> Sequence[Any]:
    """The transformer's blocks in order, or none where it has another shape."""
    count = getattr(model.config, "num_hidden_layers", None)
    lists = (part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == count)
    return list(next(lists, ()))


@contextmanager
def trimmed(
    model: Any, places: Sequence[Place], elsewhere: float = 0.0, part: tuple[Any, str] | None = None
) -> Iterator[None]:
    """The last feed-forward part, or the given one, runs only at these places. `can_trim` says if that is safe."""
    owner, name = part or feed_forward(blocks(model)[-1])
    whole = getattr(owner, name)
    distinct = np.unique(places, axis=0)  # a place written twice would get its gradient twice

    def at_places(hidden: torch.Tensor) -> torch.Tensor:
        rows, positions = on_device(distinct, hidden.device).T
        computed = whole(hidden[rows, positions].unsqueeze(0))[0]
        return hidden.new_full((*hidden.shape[:2], computed.shape[-1]), elsewhere).index_put(
            (rows, positions), computed
        )

    with replaced(owner, name, at_places):
        yield


@torch.no_grad()
def can_trim(model: Any, ids: Sequence[int], position: int, part: tuple[Any, str] | None = None) -> bool:
    """Whether the answer at one position needs no other. They are filled with NaN, which shows wherever it is read."""
    try:
        with trimmed(model, [(0, position)], torch.nan, part):
            logits = model(input_ids=on_device([ids], model.device)).logits[0]
    except Exception:  # a block of another shape can fail in any way
        return False
    return bool((logits[position] if logits.ndim == 2 else logits).isfinite().all())


def trimmable_projections(model: Any, ids: Sequence[int], position: int) -> list[tuple[Any, str]]:
    """Those of the last attention that the answer needs at its own place alone: the queries' and the output's."""
    attention = getattr(blocks(model)[-1], "attention", None) if blocks(model) else None
    parts = [(one, "forward") for one in attention.modules() if type(one) is torch.nn.Linear] if attention else []
    return [part for part in parts if can_trim(model, ids, position, part)]


def feed_forward(block: Any) -> tuple[Any, str]:
    """The owner and the name of the function that is the block's feed-forward part."""
    if hasattr(block, "feed_forward_chunk"):  # BERT and its kin
        return block, "feed_forward_chunk"
    return block.mlp if hasattr(block, "mlp") else block.ffn, "forward"


@contextmanager
def replaced(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(owner).get(name)  # a method's patch, or accelerate's hook
    setattr(owner, name, function)
    try:
        yield
    finally:
        if earlier:
            setattr(owner, name, earlier)
        else:
            delattr(owner, name)
