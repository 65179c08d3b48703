"""Preparing a model for fine-tuning: LoRA adapters and new tokens."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from cfbench.config.profile import Lora
from cfbench.core.digests import keyed_rng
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


def make_room(model: Any, tokenizer: Any) -> torch.Tensor:
    """The input embeddings, with a row for each of the tokenizer's tokens."""
    if len(tokenizer) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model.get_input_embeddings().weight


@torch.no_grad()
def add_words(model: Any, tokenizer: Any, words: Sequence[str]) -> None:
    """Each is drawn with the embeddings' mean and spread, so that they differ even where embeddings stay frozen."""
    if not words:
        return
    # WordPiece puts the spaces between words back by itself; the other kinds keep them in their tokens.
    space = "" if tokenizer.convert_tokens_to_string(["a", "b"]) == "a b" else " "
    known = model.get_input_embeddings().weight[: len(tokenizer)].float()
    mean, spread = known.mean(0), known.std(0)
    tokenizer.add_tokens([space + word for word in words])
    embeddings = make_room(model, tokenizer)
    for word in words:
        drawn = torch.from_numpy(keyed_rng("new word", word).standard_normal(len(mean)))
        embeddings[tokenizer.convert_tokens_to_ids(space + word)] = (mean + spread * drawn).to(embeddings)
