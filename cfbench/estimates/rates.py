"""How fast a model runs here, from its configuration and a short timing of matrix products. No weights are read."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F

from cfbench.models.hardware import PASS_TOKENS, Hardware
from cfbench.models.heads import blocks
from cfbench.models.loading import Family, empty_model
from cfbench.models.products import onednn_linear, prefers_onednn
from cfbench.predictors.base import Predictor
from cfbench.text import Fields

PROBE_SECONDS = 0.6
EFFICIENCY = {"cpu": 0.72, "mps": 0.6, "cuda": 0.55}  # a model's share of the matrix-product rate
LAYER_SECONDS = 5e-4  # a block's Python, for each pass


@cache
def matrix_rate(device: torch.device, dtype: torch.dtype, onednn: bool) -> float:
    """Operations a second, on products of the size that a pass has."""
    linear = onednn_linear if onednn else F.linear
    rows, width = (768, 768) if device.type == "cpu" else (8192, 2048)
    if device.type == "cpu" and dtype != torch.float32:  # emulated, it can be hundreds of times slower
        rows = 16
    values, weights = (torch.randn(count, width).to(device, dtype) for count in (rows, 4 * width))
    rates: list[float] = []
    began = time.perf_counter()
    while len(rates) < 3 or time.perf_counter() - began < PROBE_SECONDS:
        started = time.perf_counter()
        for _ in range(repeats := 1 if device.type == "cpu" else 8):
            product = linear(values, weights)
        product[0, 0].item()
        rates.append(repeats * 2 * rows * weights.numel() / (time.perf_counter() - started))
    return sorted(rates)[3 * len(rates) // 4]  # above the median, since whatever disturbs a timing slows it


@dataclass(frozen=True)
class Speed:
    hardware: Hardware
    parameters: int
    body: int  # the blocks' parameters
    head: int  # a language model's output layer's
    layers: int
    width: int

    def seconds(self, tokens: float, context: float, outputs: float = 0, gradients: bool = False) -> float:
        """Of forward passes over tokens that each attend to `context` others, with `outputs` rows of all logits."""
        device = self.hardware.device
        operations = 2 * (tokens * (self.body + 3 * self.layers * self.width * context) + outputs * self.head)
        passes = tokens / PASS_TOKENS["forward"][device.type]
        onednn = prefers_onednn(device, self.hardware.dtype) and not gradients
        rate = matrix_rate(device, self.hardware.dtype, onednn) * EFFICIENCY[device.type]
        return operations / rate + passes * self.layers * LAYER_SECONDS


def speed_of(name: str, family: Family, hardware: Hardware) -> Speed:
    model = empty_model(name, family)
    everything, embeddings = (
        sum(w.numel() for w in part.parameters()) for part in (model, model.get_input_embeddings())
    )
    body = sum(weights.numel() for block in blocks(model) for weights in block.parameters()) or everything - embeddings
    head = 0 if family == "classifier" else embeddings
    layers = getattr(model.config, "num_hidden_layers", 1)
    return Speed(hardware, everything, body, head, layers, model.get_input_embeddings().weight.shape[1])


@dataclass(frozen=True)
class MeasuredSpeed(Speed):
    """A function's, whose tokens are here its words."""

    a_token: float

    def seconds(self, tokens: float, context: float, outputs: float = 0, gradients: bool = False) -> float:
        return tokens * self.a_token


def speed_of_function(predictor: Predictor, texts: Sequence[Fields], hardware: Hardware) -> Speed:
    encoded = list(map(predictor.encode, texts))
    started = time.perf_counter()
    predictor.scores([one.row for one in encoded])
    a_word = (time.perf_counter() - started) / max(1, sum(len(one.units) for one in encoded))
    return MeasuredSpeed(hardware, 0, 0, 0, 0, 0, a_word)
