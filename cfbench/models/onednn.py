"""Faster linear layers on AMD processors with AVX-512, where MKL, which torch multiplies with, stays below oneDNN."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FEWEST_WEIGHTS = 2**16  # in a smaller layer, oneDNN takes longer to set up than it saves
TYPICAL_ROWS = 768  # a hint for the layout of packed weights, which serve any number


def prefers_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """By the processor's kind, since a timing could choose two ways on one machine, and with them other last digits."""
    return device.type == "cpu" and dtype == torch.float32 and _is_amd_with_avx512() and _operators_agree()


@cache
def _is_amd_with_avx512() -> bool:
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        with suppress(OSError):
            return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


@cache
@torch.no_grad()
def _operators_agree() -> bool:
    """The oneDNN operators are private to torch, so they are used only if they exist and give `F.linear`'s result."""
    numbers = torch.randn(33, 17, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    values, weight, bias = numbers[:6].view(2, 3, 17), numbers[6:23], numbers[-1]
    try:
        with torch.autocast("cpu", enabled=False):
            expected = torch.nn.functional.linear(values, weight, bias)
            layouts = (weight, weight.T.contiguous().T, _packed(weight))
            return all(torch.allclose(_multiply(values, one, bias), expected, atol=1e-4) for one in layouts)
    except (AttributeError, RuntimeError, TypeError):  # an operator is gone, or takes other arguments
        return False


def _multiply(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(values, weight, bias, "none", [], "")


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), TYPICAL_ROWS)


def onednn_linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`, without a gradient."""
    return _multiply(values, weight, bias)


def use_onednn(model: Any, packs: bool = False) -> None:
    """In the model's large linear layers, for passes without a gradient. Those with one gain little.

    With `packs`, a copy of the weights is laid out for oneDNN beforehand. That is a little faster, but doubles the
    memory and misses any later change to them, so it is only for generators, which are small and which nobody patches.
    """
    from transformers.pytorch_utils import Conv1D

    for layer in model.modules():
        if type(layer) in (torch.nn.Linear, Conv1D) and layer.weight.numel() >= FEWEST_WEIGHTS:
            packed = _packed(_weight(layer)) if packs else None
            layer.forward = partial(_forward, layer, packed)


def _weight(layer: Any) -> Tensor:
    return layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T  # GPT-2 keeps its own transposed


def _forward(layer: Any, packed: Tensor | None, values: Tensor) -> Tensor:
    # A method may have moved or cast the model since.
    is_plain = prefers_onednn(values.device, values.dtype) and not torch.is_autocast_enabled("cpu")
    if torch.is_grad_enabled() or not is_plain or not values.numel():
        return type(layer).forward(layer, values)
    return onednn_linear(values, _weight(layer) if packed is None else packed, layer.bias)
