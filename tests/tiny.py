"""Tiny random models, and short ways to their predictors, predictions and items."""

from functools import partial

import numpy as np

from cfbench.attribution.item import Item
from cfbench.checking.tiny_models import tiny_model as build
from cfbench.checking.tiny_models import tiny_predictor, tokenizer_for  # noqa: F401
from cfbench.checking.tiny_tokenizers import CHAT, TEXTS, byte_tokenizer, unigram_tokenizer, wordpiece_tokenizer  # noqa: F401
from cfbench.config.task import TaskIndex
from cfbench.execution.team import Team
from cfbench.models.hardware import choose_hardware
from cfbench.predictors.predictions import first_look, read_look
from cfbench.text import Example
from cfbench.training.editors import train_editor
from cfbench.training.predictors import train_predictor
from cfbench.training.recipes import editor_course, predictor_course
from cfbench.training.store import find_or_train

DEMO = TaskIndex().load(["demo"])[0]
PAPER_METHODS = "gradnorm1,gradnorm2,gradinp,erasure,kernelshap,ig,random"
CAUSAL = ["gpt2", "gpt_neox", "gptj", "llama", "gemma", "gemma2", "qwen2", "qwen3", "mistral"]
ENCODERS = ["bert", "distilbert", "xlm-roberta"]


def save(folder, architecture, family=None, **changes):
    for part in build(architecture, family, **changes):
        part.save_pretrained(folder)
    return str(folder)


def predictor(
    architecture, family=None, task=DEMO, style="chat", batch_size=None, dtype="float32", device="cpu", **changes
):
    return tiny_predictor(architecture, family, task, choose_hardware(device, dtype, batch_size), style, **changes)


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
