"""Dropout that doesn't depend on how many processes share a pass."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class SharedDropout(TorchFunctionMode):
    """Draws the masks of all the pass's `rows`, as one process would, and applies those of its `own`."""

    def __init__(self, rows: int, own: slice) -> None:
        super().__init__()
        self._rows, self._own = rows, own

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...] = (), named: Any = None
    ) -> Any:
        named = named or {}
        if function is F.dropout and named["training"] and named["p"]:
            (values,) = arguments
            if len(values) == len(range(self._rows)[self._own]):
                return values * F.dropout(values.new_ones(self._rows, *values.shape[1:]), named["p"])[self._own]
        return function(*arguments, **named)


def expose_dropout(model: Any) -> None:
    """A fused attention kernel draws its masks inside, where `SharedDropout` can't reach."""
    rates = (rate for name, rate in model.config.to_dict().items() if "att" in name and "drop" in name)
    if any(isinstance(rate, float) and rate > 0 for rate in rates):
        model.set_attn_implementation("eager")
