"""Loading models, tokenizers and adapters, with a clear message for each way that can fail."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from cfbench.digests import DIGEST_LENGTH
from cfbench.errors import UserError, brief
from cfbench.models.files import reading
from cfbench.models.trust import is_trusted

Family = Literal["causal", "classifier", "masked"]
AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "classifier": "AutoModelForSequenceClassification",
    "masked": "AutoModelForMaskedLM",
}


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Yields transformers, whose import a run with nothing to compute does without."""
    import transformers

    # The library's load reports are replaced by the checks here.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with reading(name):
        yield transformers


def load_config(name: str) -> Any:
    with _loading(name) as transformers:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=is_trusted(name))


def load_tokenizer(name: str) -> Any:
    with _loading(name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=is_trusted(name))
    # Given a folder without tokenizer files, transformers builds a tokenizer with no words.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserError(f"{name} has no tokenizer files. Save the tokenizer there with tokenizer.save_pretrained.")
    if not tokenizer.is_fast:
        raise UserError(f"The tokenizer of {name} gives no character offsets. Use a model that has a tokenizer.json.")
    return tokenizer


def load_model(name: str, family: Family, dtype: torch.dtype, new_head: bool = False, **config: Any) -> Any:
    """On the CPU. Only with `new_head` may weights be absent from the checkpoint, and only the head's."""
    with _loading(name) as transformers:
        model, report = getattr(transformers, AUTO_CLASSES[family]).from_pretrained(
            name,
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=is_trusted(name),
            use_kernels=False,  # or a GPU would fetch code from the hub, and results would depend on which it got
            ignore_mismatched_sizes=True,
            **config,
        )
    missing = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    if new_head:
        missing = [key for key in missing if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key]
    if missing:
        raise UserError(
            f"{name} has no weights for {', '.join(missing[:3])}, so as a {family} model it would answer at random. "
            "Use a checkpoint of that kind."
        )
    return model


def empty_model(name: str, family: Family) -> Any:
    """The model's shape, without any weights."""
    config = load_config(name)
    with _loading(name) as transformers, torch.device("meta"):
        return getattr(transformers, AUTO_CLASSES[family]).from_config(config, trust_remote_code=is_trusted(name))


def untie_output_layer(model: Any) -> None:
    """An adapter changes input and output embeddings separately; merged into one shared matrix it is another model."""
    head = model.get_output_embeddings()
    if head is not None and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False


def merge_adapter(model: Any, adapter: str) -> Any:
    """The model with a LoRA adapter folded into its weights. Every weight of the adapter must find its place."""
    import peft

    with _loading(adapter):
        config = peft.PeftConfig.from_pretrained(adapter)
        stored = peft.load_peft_weights(adapter, device="cpu")
    if config.peft_type != peft.PeftType.LORA:
        raise UserError(f"{adapter} is not a LoRA adapter. Merge it into its model, and give that model instead.")
    if any(word in key for key in stored for word in ("embed", "lm_head", "wte")):
        untie_output_layer(model)
    misfit = f"The adapter {adapter} doesn't fit {model.name_or_path}"
    fix = "Give the model that it was trained on."
    try:
        wrapped = peft.get_peft_model(model, config)
        report = peft.set_peft_model_state_dict(wrapped, stored)
    except (RuntimeError, ValueError, KeyError) as error:
        raise UserError(f"{misfit} ({brief(error)}). {fix}") from error
    if astray := [*report.unexpected_keys, *(key for key in report.missing_keys if "lora_" in key)]:
        raise UserError(f"{misfit}: {astray[0]} was not loaded. {fix}")
    return wrapped.merge_and_unload()


def adapter_outputs(adapter: str) -> int:
    """How many labels the head that it brings has."""
    import peft

    with _loading(adapter):
        stored = peft.load_peft_weights(adapter, device="cpu")
    if not (sizes := [len(weights) for key, weights in stored.items() if "lora_" not in key]):
        raise UserError(f"The adapter {adapter} has no classification head. Save it again with its modules_to_save.")
    return min(sizes)


def context_window(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes at once."""
    positions = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    # RoBERTa numbers its positions from just after the pad token's id.
    reserved = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return positions if reserved is None else positions - reserved - 1


def takes_token_types(model: Any, tokenizer: Any) -> bool:
    return "token_type_ids" in tokenizer.model_input_names and hasattr(model.config, "type_vocab_size")


def weights_digest(model: Any) -> str:
    hasher = hashlib.sha256()
    for name, weights in sorted(model.named_parameters()):
        hasher.update(name.encode())
        hasher.update(weights.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:DIGEST_LENGTH]
