"""Hooks into a model's attention, activations and norms, and reading its attention maps.

Every change to the model lasts for one `with` block, and is undone even if the block raises an exception.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from cfbench.attribution.item import Item, transformer_with
from cfbench.core.errors import UserError
from cfbench.models.architectures import Architecture, architecture_of, parts
from cfbench.models.heads import replaced
from cfbench.predictors.base import Forward
from cfbench.predictors.interface import Capability

Map = Callable[[Tensor], Tensor]
Weigh = Callable[[Tensor, Tensor], Tensor]  # from queries and keys to scores (rows, heads, queries, keys)
Attend = Callable[[Weigh, Tensor, Tensor, Tensor], Tensor]  # from a Weigh, queries, keys and values to mixed values
# From attention maps (layers, positions, positions) and the position where the answer is read, to scores (positions,).
AttentionReader = Callable[[Tensor, int], Tensor]
Reading = AttentionReader  # the name that method files copied from release 0.1.0 import
IMPLEMENTATION = "cfbench"  # the name under which transformers knows `_attention`
_attend: ContextVar[Attend] = ContextVar("attend")


@contextmanager
def attention(model: Any, attend: Attend) -> Iterator[None]:
    """Make every layer compute its attention with `attend`, whose tensors are (rows, heads, tokens, width).

    This is slower than the fused kernels, which never form the weights, so only methods that need the weights use it.
    """
    # transformers has a public way to set the implementation but none to read it, so we restore all settings.
    settings, is_nested = dict(vars(model.config)), _attend.get(None) is not None
    token = _attend.set(attend)
    try:
        model.set_attn_implementation(IMPLEMENTATION)
        if not is_nested and vars(model.config) == settings:  # on failure, transformers only logs a warning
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
    """Replace the output of every activation with `change(activation, input)`."""
    with ExitStack() as stack:
        for part in parts(model, architecture.activation):
            stack.enter_context(replaced(part, "forward", partial(change, part.forward)))
        if architecture.pooling:  # most heads call their activation as a function, so hook the layers around it
            first, name, second = architecture.pooling
            (before,), (after,) = parts(model, first), parts(model, second)
            held: dict[str, Tensor] = {}
            stack.enter_context(before.register_forward_hook(lambda _, __, output: held.update(given=output)))
            activated = lambda *_: change(getattr(torch, name), held.pop("given"))  # noqa: E731
            stack.enter_context(after.register_forward_pre_hook(activated))
        yield


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    """Return a layer's weight and bias on the device where it computes, even if a device map has offloaded it."""
    with align_module_device(layer) if layer.weight.is_meta else nullcontext():
        return layer.weight, getattr(layer, "bias", None)


def norms(model: Any) -> list[Any]:
    return [part for part in model.modules() if type(part).__name__.endswith(("LayerNorm", "RMSNorm"))]


def norm_scale(norm: Any, given: Tensor) -> Tensor:
    """Return the factor (..., 1) by which a norm scales its input, before the norm's weight. It is in float32."""
    given = centred(norm, given.float())
    epsilon = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    return (torch.linalg.vector_norm(given, dim=-1, keepdim=True).square() / given.shape[-1] + epsilon).rsqrt()


def centred(norm: Any, values: Tensor) -> Tensor:
    """Subtract the mean if the norm does so. LayerNorm does, and RMSNorm does not."""
    return values - values.mean(-1, keepdim=True) if isinstance(norm, torch.nn.LayerNorm) else values


def slope(given: Tensor, output: Tensor) -> Tensor:
    """Return f(x) / x, or zero where x is zero."""
    return (output / given).nan_to_num_(nan=0.0, posinf=0.0, neginf=0.0)


def read_attention(items: Sequence[Item], reader: AttentionReader, with_gradients: bool = False) -> list[Tensor]:
    """Apply `reader` to each item's attention maps, and return its scores for the units' tokens (tokens,).

    A layer's map is the attention weight, averaged over the heads. With `with_gradients`, it is the positive part of
    weight × the margin's gradient, averaged over the heads.
    """
    predictor = transformer_with(items[0].predictor, Capability.ATTENTION)
    is_encoder = architecture_of(predictor.model).is_encoder

    @torch.set_grad_enabled(with_gradients)
    def one_pass(forward: Forward, numbers: list[int]) -> list[Tensor]:
        batch = [items[i] for i in numbers]
        maps: list[Tensor] = []

        def attend(weigh: Weigh, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            weights = softmax(weigh(query, key))
            maps.append(weights.requires_grad_() if with_gradients else weights.float().mean(1))
            return weights @ value

        with attention(predictor.model, attend):
            scores = forward([item.encoded.row for item in batch])
        # If labels have several tokens, a row is fed once per label. Its own tokens get the same weights each time.
        maps_by_row = [layer.detach().unflatten(0, (len(batch), -1))[:, 0] for layer in maps]
        if with_gradients:
            gradients = torch.autograd.grad([item.margin(row) for item, row in zip(batch, scores, strict=True)], maps)
            maps_by_row = [
                (weights.float() * gradient.unflatten(0, (len(batch), -1)).sum(1)).relu().mean(1)
                for weights, gradient in zip(maps_by_row, gradients, strict=True)
            ]
        maps_by_item = torch.stack([layer.to(scores.device) for layer in maps_by_row], 1)
        token_scores = []
        for item, layers in zip(batch, maps_by_item, strict=True):
            length = item.encoded.size
            predictor.usage[id(item.encoded)].update(forward=length, backward=length if with_gradients else 0)
            token_scores.append(reader(layers[:, :length, :length], 0 if is_encoder else length - 1))
        return token_scores

    passes = predictor.in_plain_passes([item.encoded.row for item in items], one_pass, with_gradients)
    read = {i: values for numbers, answers in passes for i, values in zip(numbers, answers, strict=True)}
    return [read[i].cpu()[item.encoded.text_tokens] for i, item in enumerate(items)]
