"""Preparing a model for fine-tuning: LoRA adapters and new tokens."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from cfbench.config.profile import Lora
from cfbench.core.digests import keyed_rng
from cfbench.models.loading import untie_output_layer


def with_lora(model: Any, lora: Lora, embeddings: bool = False) -> Any:
    """Add LoRA adapters to the linear layers of the model's body.

    With `embeddings`, the input embeddings and the output layer get adapters too.
    """
    import peft
    from transformers.pytorch_utils import Conv1D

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
        # peft corrects fan_in_fan_out for each layer by itself, and warns that it did.
        warnings.filterwarnings("ignore", message=".*fan_in_fan_out")
        return peft.get_peft_model(model, config)


def grow_embeddings(model: Any, tokenizer: Any) -> torch.Tensor:
    """Grow the input embeddings to the tokenizer's size if necessary, and return their weights."""
    if len(tokenizer) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model.get_input_embeddings().weight


@torch.no_grad()
def add_words(model: Any, tokenizer: Any, words: Sequence[str]) -> None:
    """Add each word to the tokenizer and the model as one new token.

    Its embedding is drawn at random with the mean and standard deviation of the existing ones, so that the new words
    differ from each other even if the embeddings stay frozen.
    """
    if not words:
        return
    # WordPiece inserts the spaces between words when it decodes. Other tokenizers make the space part of the token.
    space = "" if tokenizer.convert_tokens_to_string(["a", "b"]) == "a b" else " "
    existing = model.get_input_embeddings().weight[: len(tokenizer)].float()
    mean, std = existing.mean(0), existing.std(0)
    tokenizer.add_tokens([space + word for word in words])
    embeddings = grow_embeddings(model, tokenizer)
    for word in words:
        noise = torch.from_numpy(keyed_rng("new word", word).standard_normal(len(mean)))
        embeddings[tokenizer.convert_tokens_to_ids(space + word)] = (mean + std * noise).to(embeddings)
