"""Tokenizers of the three common kinds, made in a moment from the built-in reviews."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from cfbench.config.files import builtin_folder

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
