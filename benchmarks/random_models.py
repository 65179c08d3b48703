"""Models with random weights, for measuring without a download. Speed doesn't depend on what a model knows."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from cfbench.config.files import builtin_folder

# model type, layers, width, heads, and the rest of the published configuration that bears on cost
Shape = tuple[str, int, int, int, dict[str, Any]]
GEMMA_2B = (
    "gemma",
    18,
    2048,
    8,
    {"vocab_size": 256_000, "intermediate_size": 16_384, "num_key_value_heads": 1, "head_dim": 256},
)
LLAMA_8B = (
    "llama",
    32,
    4096,
    32,
    {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072},
)
PYTHIA_1_4B = ("gpt_neox", 24, 2048, 16, {"vocab_size": 50_304, "intermediate_size": 8192})
TINY = ("llama", 2, 32, 2, {"vocab_size": 2000, "intermediate_size": 64, "initializer_range": 0.2})
TINY_MASKED = ("bert", 2, 32, 2, {"vocab_size": 2000, "intermediate_size": 64, "initializer_range": 0.2})
_TOKEN_STRATEGIES = ["erase", "unk", "mask", "att-zero"]


def paper_shaped_profile(folder: Path, device: torch.device, tiny: bool = False) -> Path:
    """A predictor like Gemma-2b, and an editor like Pythia-1.4b. `tiny` keeps only their architectures."""
    gemma: Shape = GEMMA_2B
    pythia: Shape = PYTHIA_1_4B
    if tiny:
        gemma = ("gemma", *TINY[1:4], TINY[4] | {"num_key_value_heads": 1, "head_dim": 16})
        pythia = ("gpt_neox", *TINY[1:])
    editor = {"kind": "causal", "model": _save(folder, pythia, device), "guidance": 0, "training": {"steps": 20}}
    return _profile(folder, {"model": _save(folder, gemma, device), "prompt": "plain"}, {"causal": editor})


def tiny_profile(folder: Path) -> Path:
    """Like `small`, with models so tiny that all the time and memory are cfbench's own."""
    causal, masked = (_save(folder, shape, torch.device("cpu")) for shape in (TINY, TINY_MASKED))
    editors = {
        "causal": {"kind": "causal", "model": causal, "training": {"steps": 100}},
        "cmlm": {"kind": "cmlm", "model": masked, "training": {"steps": 100}},
        "prompted": {"kind": "prompted", "model": masked},
    }
    return _profile(folder, {"model": causal, "prompt": "plain", "calibration_texts": 16}, editors)


def _profile(folder: Path, predictor: dict[str, Any], editors: dict[str, Any]) -> Path:
    content = {
        "profile": "random",
        "predictor": predictor,
        "editors": editors,
        "strategies": [*editors, *_TOKEN_STRATEGIES],
    }
    (path := folder / "random.yaml").write_text(json.dumps(content))
    return path


def _save(folder: Path, shape: Shape, device: torch.device) -> str:
    for part in built(shape, device):
        part.save_pretrained(folder / shape[0])
    return str(folder / shape[0])


def built(shape: Shape, device: torch.device, texts: Sequence[str] = ()) -> tuple[Any, Any]:
    """Return a model in bfloat16, and a tokenizer that has also learnt from `texts`."""
    kind, layers, width, heads, rest = shape
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, hidden_size=width, num_attention_heads=heads, **rest
    )
    torch.manual_seed(0)
    with device:
        auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
        model = auto.from_config(config, dtype=torch.bfloat16)
    return model, _tokenizer(min(4000, config.vocab_size), kind == "bert", texts)


def _tokenizer(size: int, has_mask: bool, more: Sequence[str]) -> Any:
    """Learnt from the demo's own texts, so that there a word is about a token, as with a real vocabulary."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    files = sorted((builtin_folder() / "demo").glob("*.jsonl"))
    texts = [json.loads(line)["text"] for file in files for line in file.read_text("utf-8").splitlines()]
    texts += [(builtin_folder() / "_movie_reviews.yaml").read_text("utf-8")] * 5
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<pad>", "<eos>", "[MASK]"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([*texts, *more], trainer)
    roles = {"pad_token": "<pad>", "eos_token": "<eos>"} | ({"mask_token": "[MASK]"} if has_mask else {})
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **roles)
