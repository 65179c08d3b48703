"""Reaching a model's attention, activations and norms. Each change ends with its block, also after an exception."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from cfbench.attribution.item import Item
from cfbench.core.errors import UserError
from cfbench.models.architectures import Architecture, architecture_of, parts
from cfbench.models.heads import replaced
from cfbench.predictors.base import Forward

Map = Callable[[Tensor], Tensor]
Weigh = Callable[[Tensor, Tensor], Tensor]  # from queries and keys to scores (rows, heads, queries, keys)
Attend = Callable[[Weigh, Tensor, Tensor, Tensor], Tensor]  # with queries, keys and values, to the mixed values
IMPLEMENTATION = "cfbench"
_attend: ContextVar[Attend] = ContextVar("attend")
Reading = Callable[[Tensor, int], Tensor]  # from maps (layers, tokens, tokens) and the answer's position to (tokens,)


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


def read_attention(items: Sequence[Item], reading: Reading, with_gradients: bool = False) -> list[Tensor]:
    """For each item (text tokens,). A map is the heads' mean weight, or mean positive part of weight × gradient."""
    predictor = items[0].predictor
    is_encoder = architecture_of(predictor.model).is_encoder

    @torch.set_grad_enabled(with_gradients)
    def one_pass(forward: Forward, numbers: list[int]) -> list[Tensor]:
        own = [items[i] for i in numbers]
        maps: list[Tensor] = []

        def attend(weigh: Weigh, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            weights = softmax(weigh(query, key))
            maps.append(weights.requires_grad_() if with_gradients else weights.float().mean(1))
            return weights @ value

        with attention(predictor.model, attend):
            scores = forward([item.encoded.row for item in own])
        # Where labels take several tokens, a row goes in once for each label, with the same weights on its own tokens.
        maps_by_row = [one.detach().unflatten(0, (len(own), -1))[:, 0] for one in maps]
        if with_gradients:
            gradients = torch.autograd.grad([item.margin(row) for item, row in zip(own, scores, strict=True)], maps)
            maps_by_row = [
                (weights.float() * gradient.unflatten(0, (len(own), -1)).sum(1)).relu().mean(1)
                for weights, gradient in zip(maps_by_row, gradients, strict=True)
            ]
        found = []
        for item, layers in zip(own, torch.stack([one.to(scores.device) for one in maps_by_row], 1), strict=True):
            length = len(item.encoded.row.ids)
            predictor.usage[id(item.encoded)].update(forward=length, backward=length * with_gradients)
            found.append(reading(layers[:, :length, :length], 0 if is_encoder else length - 1))
        return found

    passes = predictor.in_plain_passes([item.encoded.row for item in items], one_pass, with_gradients)
    read = {i: values for numbers, answers in passes for i, values in zip(numbers, answers, strict=True)}
    return [read[i].cpu()[item.encoded.text_tokens] for i, item in enumerate(items)]
