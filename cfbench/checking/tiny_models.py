"""Tiny random models of real architectures."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as hf

from cfbench.checking.tiny_tokenizers import byte_tokenizer, unigram_tokenizer, wordpiece_tokenizer
from cfbench.config.task import Task
from cfbench.models.hardware import Hardware
from cfbench.models.loading import AUTO_CLASSES
from cfbench.patching.architectures import ENCODERS
from cfbench.predictors.base import Predictor
from cfbench.predictors.causal import CausalPredictor
from cfbench.predictors.classifier import ClassifierPredictor
from cfbench.predictors.encoding import PromptEncoder
from cfbench.predictors.prompts import build_prompt


def tokenizer_for(architecture: str) -> Any:
    if architecture not in ENCODERS:
        return byte_tokenizer(bos=architecture in ("llama", "gemma", "gemma2"))
    return unigram_tokenizer() if "roberta" in architecture else wordpiece_tokenizer()


def tiny_model(
    architecture: str,
    family: str | None = None,
    labels: Sequence[str] = ("negative", "positive"),
    window: int = 256,
    seed: int = 0,
    **changes: Any,
) -> tuple[Any, Any]:
    """(model, tokenizer). The weights are large enough for every token to matter to the logits."""
    tokenizer = tokenizer_for(architecture)
    family = family or ("causal" if architecture not in ENCODERS else "classifier")
    grouped = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    specials: dict[str, dict[str, Any]] = {
        "gpt2": {},
        "gptj": {"rotary_dim": 4},
        "llama": grouped,
        "qwen2": grouped,
        "qwen3": grouped,
        "mistral": grouped | {"sliding_window": 12},
        "gemma": grouped,
        "gemma2": grouped | {"sliding_window": 12, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 5.0},
        "distilbert": {"hidden_dim": 48},
    }
    special = specials.get(architecture, {"intermediate_size": 48})
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": window,
        "initializer_range": 0.2,
        "pad_token_id": tokenizer.pad_token_id if architecture in ENCODERS else None,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "id2label": dict(enumerate(labels)),
    }
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(architecture, **(settings | special | changes))
    model = getattr(hf, AUTO_CLASSES[family]).from_config(config)
    if getattr(head := model.get_output_embeddings(), "bias", None) is not None:
        torch.nn.init.normal_(head.bias)
    return model.eval().requires_grad_(False), tokenizer


def tiny_predictor(
    architecture: str, family: str | None, task: Task, hardware: Hardware, style: str = "chat", **changes: Any
) -> Predictor:
    model, tokenizer = tiny_model(architecture, family, task.labels, **changes)
    model.to(hardware.device, hardware.dtype)
    if model.get_output_embeddings() is None:
        return ClassifierPredictor(model, tokenizer, task.labels, hardware)
    encoder = PromptEncoder(tokenizer, build_prompt(task, style, tokenizer))
    return CausalPredictor(model, encoder, task.labels, list(task.columns), hardware)
