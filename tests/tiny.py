"""Tiny random models of real architectures, with tokenizers of the three common kinds."""

import json
from collections import Counter
from functools import cache, partial

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from cfbench.attribution.item import Item
from cfbench.config.files import builtin_folder
from cfbench.config.task import TaskIndex
from cfbench.execution.team import Team
from cfbench.models.hardware import choose_hardware
from cfbench.predictors.causal import CausalPredictor
from cfbench.predictors.classifier import ClassifierPredictor
from cfbench.predictors.encoding import PromptEncoder
from cfbench.predictors.predictions import first_look, read_look
from cfbench.predictors.prompts import build_prompt
from cfbench.text import Example
from cfbench.training.editors import train_editor
from cfbench.training.predictors import train_predictor
from cfbench.training.recipes import editor_course, predictor_course
from cfbench.training.store import find_or_train

DEMO = TaskIndex().load(["demo"])[0]
TEXTS = [json.loads(line)["text"] for line in (builtin_folder() / "demo/train.jsonl").read_text("utf-8").splitlines()]
CORPUS = [
    *TEXTS,
    *["Is this movie review positive or negative? Answer: negative positive", "positive: a good bad film story"] * 20,
]
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PAPER_METHODS = "gradnorm1,gradnorm2,gradinp,erasure,kernelshap,ig,random"
CAUSAL = ["gpt2", "gpt_neox", "gptj", "llama", "gemma", "gemma2", "qwen2", "qwen3", "mistral"]
ENCODERS = ["bert", "distilbert", "xlm-roberta"]
AUTO = {
    "causal": hf.AutoModelForCausalLM,
    "classifier": hf.AutoModelForSequenceClassification,
    "masked": hf.AutoModelForMaskedLM,
}


@cache
def _byte_pairs():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<bos>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=900, special_tokens=special, initial_alphabet=alphabet)
    )
    return core.to_str()


def byte_tokenizer(bos=False):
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


def _words_and_letters():
    words = Counter(word for text in CORPUS for word in text.lower().split() if word.isalpha())
    letters = sorted(set("".join(CORPUS) + "[]<>/|{}_`0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ") - {" "})
    return [word for word, count in words.items() if count > 1 and len(word) > 1], letters


def wordpiece_tokenizer():
    words, letters = _words_and_letters()
    letters = [letter for letter in letters if letter == letter.lower()]
    endings = [f"##{ending}" for ending in [*letters, "ing", "ed", "ly"]]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *letters, *endings]
    return hf.BertTokenizer(vocab={token: i for i, token in enumerate(vocabulary)})


def unigram_tokenizer(more=()):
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


def tokenizer_for(architecture):
    if architecture not in ENCODERS:
        return byte_tokenizer(bos=architecture in ("llama", "gemma", "gemma2"))
    return unigram_tokenizer() if architecture == "xlm-roberta" else wordpiece_tokenizer()


def build(architecture, family=None, labels=("negative", "positive"), window=256, seed=0, **changes):
    """(model, tokenizer). The weights are large enough for every token to matter to the logits."""
    tokenizer = tokenizer_for(architecture)
    family = family or ("causal" if architecture not in ENCODERS else "classifier")
    grouped = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    special = {
        "gpt2": {},
        "gptj": {"rotary_dim": 4},
        "llama": grouped,
        "qwen2": grouped,
        "qwen3": grouped,
        "mistral": grouped | {"sliding_window": 12},
        "gemma": grouped,
        "gemma2": grouped | {"sliding_window": 12, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 5.0},
        "distilbert": {"hidden_dim": 48},
    }.get(architecture, {"intermediate_size": 48})
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": window,
        "initializer_range": 0.2,
        "pad_token_id": None if architecture in CAUSAL else tokenizer.pad_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "id2label": dict(enumerate(labels)),
    }
    torch.manual_seed(seed)
    model = AUTO[family].from_config(hf.AutoConfig.for_model(architecture, **(settings | special | changes)))
    if getattr(head := model.get_output_embeddings(), "bias", None) is not None:
        torch.nn.init.normal_(head.bias)
    return model.eval().requires_grad_(False), tokenizer


def save(folder, architecture, family=None, **changes):
    for part in build(architecture, family, **changes):
        part.save_pretrained(folder)
    return str(folder)


def predictor(
    architecture, family=None, task=DEMO, style="chat", batch_size=None, dtype="float32", device="cpu", **changes
):
    model, tokenizer = build(architecture, family, labels=task.labels, **changes)
    hardware = choose_hardware(device, dtype, batch_size)
    model.to(hardware.device, hardware.dtype)
    if model.get_output_embeddings() is None:
        return ClassifierPredictor(model, tokenizer, task.labels, hardware)
    encoder = PromptEncoder(tokenizer, build_prompt(task, style, tokenizer))
    return CausalPredictor(model, encoder, task.labels, list(task.columns), hardware)


def predictions(predictor, texts, unit="token"):
    examples = [Example({"text": text} if isinstance(text, str) else text, 0) for text in texts]
    return list(map(partial(read_look, unit=unit), examples, first_look(predictor, examples)))


def trained(spec, examples, hardware=None):
    """The folder of an editor or predictor, trained on the CPU unless the cache has it."""
    hardware = hardware or choose_hardware("cpu")
    make, train = (editor_course, train_editor) if hasattr(spec, "kind") else (predictor_course, train_predictor)
    course = make(spec, DEMO, examples, hardware.dtype_name)
    return find_or_train(course, partial(train, course, DEMO, hardware, Team()))


def items(predictor, texts, aid=None, unit="token", seed=0):
    return [
        Item(p.example.id, p.encoded, predictor, p.target, p.foil, np.random.default_rng(seed), {}, aid)
        for p in predictions(predictor, texts, unit)
    ]


def plain_scores(predictor, **inputs):
    """(rows, labels) from the model as anyone would call it: no cache, no hooks, the whole output layer."""
    logits = predictor.model(**inputs).logits
    if logits.ndim == 2:
        return logits
    first_ids = [predictor.tokenizer.encode(f" {label}", add_special_tokens=False)[0] for label in predictor.labels]
    return logits[:, -1, first_ids]
