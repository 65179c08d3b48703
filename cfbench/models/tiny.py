"""Tiny random models and tokenizers of real architectures, for `cfbench validate` and the tests."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from cfbench.config.files import builtin_folder
from cfbench.models.architectures import ENCODERS
from cfbench.models.loading import AUTO_CLASSES

TEXTS = [json.loads(line)["text"] for line in (builtin_folder() / "demo/train.jsonl").read_text("utf-8").splitlines()]
CORPUS = [
    *TEXTS,
    *["Is this movie review positive or negative? Answer: negative positive", "positive: a good bad film story"] * 20,
]
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@cache
def _byte_pairs() -> str:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<bos>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        CORPUS,
        trainers.BpeTrainer(vocab_size=900, special_tokens=special, initial_alphabet=alphabet, show_progress=False),
    )
    return core.to_str()


def byte_tokenizer(bos: bool = False) -> Any:
    """Like GPT-2's and SmolLM2's: no mask token, and control tokens for pad and unknown."""
    core = Tokenizer.from_str(_byte_pairs())
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 3)])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        unk_token="<|endoftext|>",
    )
    tokenizer.chat_template = CHAT if bos else CHAT.removeprefix("{{ bos_token }}")
    return tokenizer


def _words_and_letters() -> tuple[list[str], list[str]]:
    words = Counter(word for text in CORPUS for word in text.lower().split() if word.isalpha())
    letters = sorted(set("".join(CORPUS) + "[]<>/|{}_`0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ") - {" "})
    return [word for word, count in words.items() if count > 1 and len(word) > 1], letters


def wordpiece_tokenizer() -> Any:
    words, letters = _words_and_letters()
    letters = [letter for letter in letters if letter == letter.lower()]
    endings = [f"##{ending}" for ending in [*letters, "ing", "ed", "ly"]]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *letters, *endings]
    return hf.BertTokenizer(vocab={token: i for i, token in enumerate(vocabulary)})


def unigram_tokenizer(more: Sequence[str] = ()) -> Any:
    """Like XLM-R's, whose special tokens are ordinary pieces too."""
    words, letters = _words_and_letters()
    pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
    pieces += [(f"▁{word}", -3.0) for word in words] + [(letter, -6.0) for letter in ["▁", *letters]]
    pieces += [(piece, -4.0) for piece in more]
    core = Tokenizer(models.Unigram(pieces, unk_id=3))
    core.normalizer, core.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    core.decoder = decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    roles = {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>", "pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **{f"{role}_token": t for role, t in roles.items()})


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
