"""Loading models, tokenizers and adapters, with a clear message for each way that can fail."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from cfbench.core.digests import DIGEST_LENGTH
from cfbench.core.errors import UserError, brief
from cfbench.models.files import locate, may_run_own_code, reading

Family = Literal["causal", "classifier", "masked"]
AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "classifier": "AutoModelForSequenceClassification",
    "masked": "AutoModelForMaskedLM",
}
# Without it, transformers follows a .bin checkpoint with a converted copy, downloaded in a background thread.
NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Yields transformers, whose import a run with nothing to compute does without."""
    import transformers

    # The library's load reports are replaced by the checks here.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    earlier = os.environ.get(NO_CONVERSION)
    os.environ[NO_CONVERSION] = "1"
    try:
        with reading(name):
            yield transformers
    finally:
        os.environ.pop(NO_CONVERSION, None)
        if earlier is not None:
            os.environ[NO_CONVERSION] = earlier


def _from_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    repository, revision = locate(name)
    if revision:
        options["revision"] = revision
    return auto_class.from_pretrained(repository, trust_remote_code=may_run_own_code(name), **options)


def load_config(name: str) -> Any:
    with _loading(name) as transformers:
        return _from_pretrained(transformers.AutoConfig, name)


def load_tokenizer(name: str) -> Any:
    with _loading(name) as transformers:
        tokenizer = _from_pretrained(transformers.AutoTokenizer, name)
    # Given a folder without tokenizer files, transformers builds a tokenizer with no words.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserError(f"{name} has no tokenizer files. Save the tokenizer there with tokenizer.save_pretrained.")
    if not tokenizer.is_fast:
        raise UserError(f"The tokenizer of {name} gives no character offsets. Use a model that has a tokenizer.json.")
    return tokenizer


def load_model(name: str, family: Family, dtype: torch.dtype, new_head: bool = False, **config: Any) -> Any:
    """On the CPU. Only with `new_head`, for a head that is about to be trained, may any weights be missing."""
    model, missing = _load_checkpoint(name, family, dtype, config)
    if new_head:
        missing = [key for key in missing if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key]
    if missing:
        raise UserError(
            f"{name} has no weights for {', '.join(missing[:3])}, so as a {family} model it would answer at random. "
            "Use a checkpoint of that kind."
        )
    return model


def load_with_adapter(name: str, adapter: str, family: Family, dtype: torch.dtype, **config: Any) -> Any:
    """The model with the adapter merged in. The adapter must bring every weight that the checkpoint lacks."""
    model, missing = _load_checkpoint(name, family, dtype, config)
    # A weight that starts as NaN stays so under a LoRA update. Only a whole copy from the adapter replaces it.
    weights = model.state_dict()
    for key in missing:
        if weights[key].is_floating_point():
            weights[key].fill_(torch.nan)
    model = merge_adapter(model, adapter)
    weights = model.state_dict()
    if unloaded := [key for key in missing if not weights[key].is_floating_point() or weights[key].isnan().any()]:
        modules = sorted({key.rpartition(".")[0] for key in unloaded})
        raise UserError(
            f"Neither {name} nor the adapter {adapter} has weights for {', '.join(unloaded[:3])}, so the model would "
            f"answer at random. Train the adapter with {', '.join(modules[:3])} in its modules_to_save, "
            "or merge it into the model that it was trained with and give that."
        )
    return model


def _load_checkpoint(name: str, family: Family, dtype: torch.dtype, config: dict[str, Any]) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that transformers initialised at random."""
    with _loading(name) as transformers:
        model, report = _from_pretrained(
            getattr(transformers, AUTO_CLASSES[family]),
            name,
            dtype=dtype,
            output_loading_info=True,
            use_kernels=False,  # or a GPU would fetch code from the hub, and results would depend on which it got
            ignore_mismatched_sizes=True,
            **config,
        )
    return model, sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})


def empty_model(name: str, family: Family) -> Any:
    """The model's shape, without any weights."""
    config = load_config(name)
    with _loading(name) as transformers, torch.device("meta"):
        return getattr(transformers, AUTO_CLASSES[family]).from_config(config, trust_remote_code=may_run_own_code(name))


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
        repository, revision = locate(adapter)
        config = peft.PeftConfig.from_pretrained(repository, revision=revision)
        stored = peft.load_peft_weights(repository, device="cpu", revision=revision)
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
        repository, revision = locate(adapter)
        stored = peft.load_peft_weights(repository, device="cpu", revision=revision)
    if not (sizes := [len(weights) for key, weights in stored.items() if "lora_" not in key]):
        raise UserError(f"The adapter {adapter} has no classification head. Save it again with its modules_to_save.")
    return min(sizes)


def context_window(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes at once."""
    stated = getattr(model.config, "max_position_embeddings", None) or 0  # XLNet, which has no limit, states -1
    positions = stated if stated > 0 else tokenizer.model_max_length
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
