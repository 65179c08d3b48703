"""DecompX's pass. The model's own code runs on a batch whose rows are the tokens' shares of one text's states."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cfbench.attribution import hooks
from cfbench.attribution.hooks import Map, Weigh
from cfbench.models.architectures import architecture_of, parts
from cfbench.models.heads import blocks, feed_forward, replaced
from cfbench.predictors.classifier import ClassifierPredictor
from cfbench.predictors.encoding import Encoded

VECTORS_AT_ONCE = 4096  # in a feed-forward part, which is four times as wide as the states


@torch.no_grad()
def score_shares(predictor: ClassifierPredictor, encoded: Encoded) -> Tensor:
    """(all tokens of the row, labels), on the CPU. They add up to the label scores."""
    model, last = predictor.model, predictor.last_layer
    architecture = architecture_of(model)
    matching, features = parts(model, *architecture.matching), []
    with ExitStack() as stack:
        stack.enter_context(model.base_model.embeddings.register_forward_hook(_one_share_each))
        stack.enter_context(hooks.attention(model, _attend))
        stack.enter_context(hooks.activations(model, architecture, activated))
        stack.enter_context(last.register_forward_pre_hook(lambda _, given: features.append(given[0].float())))
        for layer in (part for part in model.modules() if isinstance(part, torch.nn.Linear)):
            forward = partial(_of_the_sum, layer.forward) if layer in matching else partial(linear, layer)
            stack.enter_context(replaced(layer, "forward", forward))
        for block in blocks(model):
            for norm in hooks.norms(block):
                stack.enter_context(replaced(norm, "forward", partial(normalised, norm)))
            owner, name = feed_forward(block)
            in_parts = partial(_in_parts, getattr(owner, name), block is blocks(model)[-1])
            stack.enter_context(replaced(owner, name, in_parts))
        predictor.plain_forward([encoded.row])
    predictor.usage[id(encoded)]["forward"] += len(encoded.row.ids) ** 2
    weight, bias = last.weight[predictor.outputs].float().cpu(), last.bias[predictor.outputs].float().cpu()
    return with_bias(F.linear(features[0].cpu(), weight), bias - torch.from_numpy(predictor.offsets).float())


def with_bias(shares: Tensor, bias: Tensor | None) -> Tensor:
    """Each share (shares, ..., width) gets the bias in proportion to its absolute dot product with it."""
    if bias is None:
        return shares
    claims = (shares @ bias).abs().float().unsqueeze(-1) + 1e-12
    return shares.addcmul((claims / claims.sum(0)).to(shares.dtype), bias)


def linear(layer: Any, shares: Tensor) -> Tensor:
    """This replaces the layer's `forward`, and with it the move to the layer's card that a device map adds."""
    weight, bias = hooks.weight_and_bias(layer)
    return with_bias(F.linear(shares.to(weight.device), weight), bias)


def normalised(norm: Any, shares: Tensor) -> Tensor:
    weight, bias = hooks.weight_and_bias(norm)
    shares = shares.to(weight.device)
    scale = (hooks.norm_scale(norm, shares.sum(0)) * weight).to(shares.dtype)
    return with_bias(hooks.centred(norm, shares) * scale, bias)


def activated(activation: Map, shares: Tensor) -> Tensor:
    whole = shares.sum(0)
    return shares * hooks.slope(whole, activation(whole))


def _one_share_each(_layer: Any, _given: Any, states: Tensor) -> Tensor:
    """(shares, positions, width) from (1, positions, width)."""
    return torch.eye(states.shape[1]).to(states).unsqueeze(-1) * states


def _of_the_sum(forward: Map, shares: Tensor) -> Tensor:
    return forward(shares.sum(0, keepdim=True)).expand(len(shares), -1, -1)


def _attend(weigh: Weigh, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return torch.einsum("hqk,shkw->shqw", hooks.softmax(weigh(query[:1], key[:1]))[0], value)


def _in_parts(forward: Map, is_last: bool, shares: Tensor) -> Tensor:
    if is_last:  # the head reads the first position alone
        return forward(shares[:, :1])
    return torch.cat([forward(part) for part in shares.split(max(1, VECTORS_AT_ONCE // len(shares)), dim=1)], dim=1)
