"""Loading models, tokenizers and adapters, with a clear message for each way that can fail."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from transformers.utils import cached_file

from cfbench.digests import DIGEST_LENGTH, digest
from cfbench.errors import UserError, brief, causes

Family = Literal["causal", "classifier", "masked"]
ADAPTER_CONFIG = "adapter_config.json"
_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "classifier": "AutoModelForSequenceClassification",
    "masked": "AutoModelForMaskedLM",
}
_MODEL_FILES = (".safetensors", ".bin", ".json", ".txt", ".model", ".jinja")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    # The library's load reports are replaced by the checks here.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the HTTP client's, the hub's and the file formats' errors share no base class
        raise UserError(_why_not_loaded(name, error)) from error


def _why_not_loaded(name: str, error: Exception) -> str:
    chain = causes(error)
    if any(isinstance(cause, GatedRepoError) for cause in chain):
        return (
            f"The model {name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then run 'hf auth login' or set HF_TOKEN."
        )
    if Path(name).is_dir():
        return f"Can't load the model in {name} ({brief(error)}). Save model and tokenizer there with save_pretrained."
    if any(isinstance(cause, RepositoryNotFoundError | HFValidationError) for cause in chain):
        return f"'{name}' is neither a folder nor a model on the hub. Check the name; a private model needs HF_TOKEN."
    return f"Can't load {name} from the hub ({brief(error)}). Check the name and the connection, or give a folder."


def adapter_config(name: str) -> dict[str, Any] | None:
    """A PEFT adapter's settings, or None where `name` is no adapter."""
    with _loading(name):
        path = cached_file(name, ADAPTER_CONFIG, _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(path).read_text(encoding="utf-8")) if path else None


def load_config(name: str) -> Any:
    with _loading(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def is_causal(config: Any) -> bool:
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ())


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Given a folder without tokenizer files, transformers builds a tokenizer with no words.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserError(f"{name} has no tokenizer files. Save the tokenizer there with tokenizer.save_pretrained.")
    if not tokenizer.is_fast:
        raise UserError(f"The tokenizer of {name} gives no character offsets. Use a model that has a tokenizer.json.")
    return tokenizer


def load_model(name: str, family: Family, dtype: torch.dtype, new_head: bool = False, **config: Any) -> Any:
    """On the CPU. Only with `new_head` may weights be absent from the checkpoint, and only the head's."""
    with _loading(name):
        model, report = getattr(transformers, _AUTO_CLASSES[family]).from_pretrained(
            name,
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=False,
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


def for_inference(model: Any, device: torch.device) -> Any:
    return model.requires_grad_(False).eval().to(device)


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


def revision(name: str) -> str:
    """Changes when the named model does, and needs no download of weights: the hub's commit, or a folder's hash."""
    if not Path(name).is_dir():
        with _loading(name):
            return Path(cached_file(name, "config.json")).parent.name
    return folder_digest(Path(name))


def folder_digest(folder: Path, without: str = "") -> str:
    hashes = {}
    for path in folder.iterdir():
        if path.suffix in _MODEL_FILES and path.name != without:
            with path.open("rb") as file:
                hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest(hashes)
