"""Working out what a predictor's name stands for, from its small files alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cfbench.config.profile import PredictorSpec
from cfbench.core.errors import UserError
from cfbench.models.files import adapter_config, is_causal, is_classifier, model_config, read_manifest
from cfbench.models.revisions import COMMIT
from cfbench.predictors.user_functions import is_function


@dataclass(frozen=True)
class PredictorSource:
    model: str
    adapter: str | None
    family: Literal["causal", "classifier", "function"]
    prompt: str
    adapter_has_head: bool
    trained: dict[str, Any] | None  # how cfbench trained it, if it did
    architecture: str


def resolve_source(spec: PredictorSpec) -> PredictorSource:
    model, adapter = spec.model, spec.adapter
    if is_function(model):
        if adapter or spec.training or spec.num_fewshot or spec.prompt != "auto" or spec.max_tokens:
            raise UserError("A function takes no adapter, prompt, token limit or training. Leave those options out.")
        return PredictorSource(model, None, "function", "", False, None, "function")
    settings = adapter_config(adapter or model)
    if adapter and not settings:
        raise UserError(f"{adapter} has no adapter_config.json, so it is no PEFT adapter. Give it as --model.")
    if settings and not adapter:
        model, adapter = _base_of(model, settings), model
    adapter_has_head = bool(settings and settings.get("task_type") == "SEQ_CLS")
    config = model_config(model)
    if config.get("is_encoder_decoder"):
        raise UserError(f"{model} is an encoder-decoder, which cfbench can't explain. Use an encoder or a causal LM.")

    family = spec.family
    if family == "auto":
        if adapter_has_head or is_classifier(config):
            family = "classifier"
        elif is_causal(config):
            family = "causal"
        elif spec.training:
            family = "classifier"
        else:
            raise UserError(
                f"{model} is neither a causal language model nor a sequence classifier. "
                f"Give it a head with: cfbench train predictor --task TASK --model {model}"
            )
    if family == "classifier" and (spec.num_fewshot or spec.prompt in ("plain", "chat")):
        raise UserError(f"{model} is a classifier and takes no prompt. Leave out the prompt and few-shot options.")

    manifest = read_manifest(Path(adapter or model))
    prompt: str = spec.prompt
    if prompt == "auto" and manifest:
        prompt = manifest["recipe"].get("prompt_style", prompt)
    elif prompt == "auto" and spec.training:
        prompt = "tuned"
    trained = manifest and manifest["recipe"]
    return PredictorSource(model, adapter, family, prompt, adapter_has_head, trained, str(config.get("model_type")))


def _base_of(adapter: str, settings: dict[str, Any]) -> str:
    """The model that the adapter was trained on, at the revision of that time if PEFT or cfbench recorded it."""
    if not (base := settings.get("base_model_name_or_path")):
        raise UserError(f"The adapter {adapter} doesn't name its model. Give --model BASE --adapter {adapter}.")
    manifest = read_manifest(Path(adapter))
    trained_at = manifest["recipe"].get("revision", "") if manifest else ""
    revision = trained_at if COMMIT.fullmatch(trained_at) else settings.get("revision")
    return f"{base}@{revision}" if revision and not Path(base).is_dir() else str(base)
