"""Running a model's last layers only where its answer is read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from cfbench.models.batching import on_device

Place = tuple[int, int]  # row, position
HALF_PRECISION: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)
WEIGHTS_AT_ONCE = 2**22  # how many weights of an output layer are converted to float32 at a time: 16 MiB


def linear_in_float32(layer: Any, hidden: torch.Tensor, outputs: torch.Tensor | slice = slice(None)) -> torch.Tensor:
    """In bfloat16 a logit near 20 moves in steps of 0.125, which would round small effects on the margin to zero."""
    bias = None if layer.bias is None else layer.bias[outputs].float()
    return F.linear(hidden.float(), layer.weight[outputs].float(), bias)


def logits_at(
    model: Any,
    places: Sequence[Place],
    vocabulary: torch.Tensor | None = None,
    trim: bool = False,
    in_float32: bool = True,
    **inputs: Any,
) -> torch.Tensor:
    """(places, vocabulary): a language model's logits at these places, in float32.

    The output layer is narrowed for the length of one ordinary forward pass, so whatever an architecture does
    before or after that layer (Gemma 2 caps its logits, Cohere scales them) still happens.

    A half-precision output layer is computed in float32, because GPT-2's logits lie near -70, where bfloat16 moves in
    steps of 0.5. Training turns that off with `in_float32`, and leaves the precision to autocast.
    """
    head = model.get_output_embeddings()
    whole = head.forward
    rows, positions = on_device(places, inputs["input_ids"].device).T
    was_called = False

    def narrowed(hidden: torch.Tensor) -> torch.Tensor:
        nonlocal was_called
        was_called = True
        hidden = hidden[rows, positions].unsqueeze(0)
        if vocabulary is not None and type(head).forward is torch.nn.Linear.forward:
            return linear_in_float32(head, hidden, vocabulary)
        # The layer's own code runs, so that an adapter on it, or a hook that fetches its weights, still applies.
        with _Float32Logits(head) if in_float32 and hidden.dtype in HALF_PRECISION else nullcontext():
            logits = whole(hidden)
        return logits if vocabulary is None else logits[..., vocabulary]

    with ExitStack() as stack:
        stack.enter_context(replaced(head, "forward", narrowed))
        if trim:
            stack.enter_context(trimmed(model, places))
        logits = model(**inputs).logits
    if was_called:
        return logits[0].float()
    # A few models (MobileBERT) multiply by the layer's weights themselves, and so return the logits of all positions.
    return logits[rows, positions][:, slice(None) if vocabulary is None else vocabulary].float()


class _Float32Logits(TorchFunctionMode):
    """Inside this block, a linear layer with as many outputs as `head` returns float32."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self._outputs = getattr(head, "out_features", None)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...] = (), named: Any = None
    ) -> Any:
        return (self._linear if function is F.linear else function)(*arguments, **(named or {}))

    def _linear(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if len(weight) != self._outputs or weight.dtype not in HALF_PRECISION or weight.dtype != input.dtype:
            return F.linear(input, weight, bias)
        with torch.autocast(input.device.type, enabled=False):
            logits = _Float32Product.apply(input.flatten(0, -2), weight).unflatten(0, input.shape[:-1])
        return logits if bias is None else logits + bias


class _Float32Product(torch.autograd.Function):
    """`hidden @ weight.T` of half-precision matrices, without rounding the result.

    It never holds a float32 copy of all the weights, which would take 2 GiB for Gemma-2b.
    """

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(hidden, weight)
        if hidden.is_cuda:  # CUDA's half-precision kernels add up in float32 anyway, and can return that sum
            return torch.mm(hidden, weight.T, out_dtype=torch.float32)
        hidden = hidden.float()
        logits = hidden.new_empty(len(hidden), len(weight))
        step = max(1, WEIGHTS_AT_ONCE // weight.shape[1])
        for start in range(0, len(weight), step):
            logits[:, start : start + step] = F.linear(hidden, weight[start : start + step].float())
        return logits

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        hidden, weight = context.saved_tensors
        gradient = gradients[0].to(weight.dtype)
        for_hidden, for_weight = context.needs_input_grad
        return gradient @ weight if for_hidden else None, gradient.T @ hidden if for_weight else None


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
        if earlier is not None:
            setattr(owner, name, earlier)
        else:
            delattr(owner, name)
