"""Each layer's attention weights, or their products with the margin's gradient."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cfbench.attribution.item import Item
from cfbench.patching import hooks
from cfbench.patching.architectures import architecture_of
from cfbench.predictors.base import Forward

Reading = Callable[[Tensor, int], Tensor]  # from maps (layers, tokens, tokens) and the answer's position to (tokens,)


def read_attention(items: Sequence[Item], reading: Reading, with_gradients: bool = False) -> list[Tensor]:
    """For each item (text tokens,). A map is the heads' mean weight, or mean positive part of weight × gradient."""
    predictor = items[0].predictor
    is_encoder = architecture_of(predictor.model).is_encoder

    @torch.set_grad_enabled(with_gradients)
    def one_pass(forward: Forward, numbers: list[int]) -> list[Tensor]:
        own = [items[i] for i in numbers]
        maps: list[Tensor] = []

        def attend(weigh: hooks.Weigh, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            weights = hooks.softmax(weigh(query, key))
            maps.append(weights.requires_grad_() if with_gradients else weights.float().mean(1))
            return weights @ value

        with hooks.attention(predictor.model, attend):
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
            predictor.ledger[id(item.encoded)].update(forward=length, backward=length * with_gradients)
            found.append(reading(layers[:, :length, :length], 0 if is_encoder else length - 1))
        return found

    passes = predictor.in_plain_passes([item.encoded.row for item in items], one_pass, with_gradients)
    read = {i: values for numbers, answers in passes for i, values in zip(numbers, answers, strict=True)}
    return [read[i].cpu()[item.encoded.text_tokens] for i, item in enumerate(items)]
