"""Putting LoRA adapters on a model."""

import warnings
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from cfbench.config.profile import Lora
from cfbench.models.loading import untie_output_layer


def with_lora(model: Any, lora: Lora, embeddings: bool = False) -> Any:
    """Adapters on the linear layers of the model's body; with `embeddings`, on its input and output layers too."""
    import peft

    layers = {layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear | Conv1D)}
    if embeddings:
        untie_output_layer(model)
        layers |= {model.get_input_embeddings(), model.get_output_embeddings()}
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=[name for name, layer in model.named_modules() if layer in layers],
    )
    with warnings.catch_warnings():
        # peft sets this flag right for each layer by itself, and warns that it did.
        warnings.filterwarnings("ignore", message=".*fan_in_fan_out")
        return peft.get_peft_model(model, config)
