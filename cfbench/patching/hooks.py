"""Reaching a model's attention, activations and norms. Each change ends with its block, also after an exception."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from cfbench.errors import UserError
from cfbench.models.heads import replaced
from cfbench.patching.architectures import Architecture, parts

Map = Callable[[Tensor], Tensor]
Weigh = Callable[[Tensor, Tensor], Tensor]  # from queries and keys to scores (rows, heads, queries, keys)
Attend = Callable[[Weigh, Tensor, Tensor, Tensor], Tensor]  # with queries, keys and values, to the mixed values
IMPLEMENTATION = "cfbench"
_attend: ContextVar[Attend] = ContextVar("attend")


@contextmanager
def attention(model: Any, attend: Attend) -> Iterator[None]:
    """Every layer attends by this function, whose tensors are (rows, heads, tokens, width).

    Fused kernels never form the weights, so only the methods that need them pay for this plain way.
    """
    # transformers has a public way to set the implementation but none to read it, so all settings are put back.
    settings, is_nested = dict(vars(model.config)), _attend.get(None) is not None
    token = _attend.set(attend)
    try:
        model.set_attn_implementation(IMPLEMENTATION)
        if not is_nested and vars(model.config) == settings:  # transformers only logs a warning
            raise UserError(f"{type(model).__name__} doesn't let its attention be replaced. Choose another method.")
        yield
    finally:
        vars(model.config).clear()
        vars(model.config).update(settings)
        _attend.reset(token)


def softmax(scores: Tensor) -> Tensor:
    return scores.softmax(-1, dtype=torch.float32).to(scores.dtype)


def _attention(
    _layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    def weigh(query: Tensor, key: Tensor) -> Tensor:
        scores = query @ key.mT * (settings.get("scaling") or query.shape[-1] ** -0.5)
        if cap := settings.get("softcap"):
            scores = cap * (scores / cap).tanh()
        return scores if mask is None else scores + mask

    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return _attend.get()(weigh, query, key, value).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, eager_mask)


@contextmanager
def activations(model: Any, architecture: Architecture, change: Callable[[Map, Tensor], Tensor]) -> Iterator[None]:
    """`change(activation, its input)` takes the place of every activation's output."""
    with ExitStack() as stack:
        for part in parts(model, architecture.activation):
            stack.enter_context(replaced(part, "forward", lambda given, own=part.forward: change(own, given)))
        if architecture.pooling:  # most heads call theirs as a function, so it is met at the layers around it
            first, name, second = architecture.pooling
            (before,), (after,) = parts(model, first), parts(model, second)
            held: dict[str, Tensor] = {}
            stack.enter_context(before.register_forward_hook(lambda _, __, output: held.update(given=output)))
            activated = lambda *_: change(getattr(torch, name), held.pop("given"))  # noqa: E731
            stack.enter_context(after.register_forward_pre_hook(activated))
        yield


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    """On the device where the layer computes, also if a device map keeps the layer on the CPU between passes."""
    with align_module_device(layer) if layer.weight.is_meta else nullcontext():
        return layer.weight, getattr(layer, "bias", None)


def norms(model: Any) -> list[Any]:
    return [part for part in model.modules() if type(part).__name__.endswith(("LayerNorm", "RMSNorm"))]


def norm_scale(norm: Any, given: Tensor) -> Tensor:
    """(..., 1), in float32: one over the spread that the norm divides by."""
    given = centred(norm, given.float())
    epsilon = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    return (torch.linalg.vector_norm(given, dim=-1, keepdim=True).square() / given.shape[-1] + epsilon).rsqrt()


def centred(norm: Any, values: Tensor) -> Tensor:
    return values - values.mean(-1, keepdim=True) if isinstance(norm, torch.nn.LayerNorm) else values


def slope(given: Tensor, output: Tensor) -> Tensor:
    """f(x) / x, and zero at zero."""
    return (output / given).nan_to_num_(nan=0.0, posinf=0.0, neginf=0.0)
