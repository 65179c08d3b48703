"""Fine-tuning a predictor: a causal model on the label's tokens alone, or a classifier's head and body."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cfbench.config.profile import PredictorSpec, Training
from cfbench.config.task import Task
from cfbench.console import note
from cfbench.errors import UserError
from cfbench.models.hardware import Hardware
from cfbench.models.loading import context_window, load_model, load_tokenizer, takes_token_types
from cfbench.predictors.classifier import ensure_pad_id
from cfbench.predictors.encoding import ClassifierEncoder, PromptEncoder
from cfbench.predictors.prompts import build_prompt
from cfbench.predictors.source import resolve_source
from cfbench.text import Example
from cfbench.training.loop import Lesson, continuation, describe_training, fit, weights_dtype
from cfbench.training.lora import with_lora
from cfbench.training.store import find_or_train


def trained_predictor(spec: PredictorSpec, task: Task, examples: list[Example], hardware: Hardware) -> Path:
    """The folder of the fine-tuned predictor: an adapter for a causal model under LoRA, otherwise a whole model."""
    source = resolve_source(spec)
    if source.adapter:
        raise UserError(f"{source.adapter} is an adapter. Fine-tune from a whole model, such as {source.model}.")
    training = spec.training
    assert training is not None
    # An adapter stores its model's name, which must still lead there from another working directory.
    base = str(Path(source.model).resolve()) if Path(source.model).is_dir() else source.model
    tokenizer = load_tokenizer(base)
    recipe = describe_training(base, training, task.labels, examples, hardware) | {"family": source.family}
    if source.family == "causal":
        encoder = PromptEncoder(tokenizer, build_prompt(task, source.prompt, tokenizer))
        recipe |= {"prompt_style": encoder.prompt.style, "prompt": encoder.prompt.marked}

    def train(folder: Path) -> dict[str, Any]:
        torch.manual_seed(training.seed)
        if source.family == "causal":
            model, lesson = _causal(base, encoder, task, training, hardware)
        else:
            model, lesson = _classifier(base, tokenizer, task)
        lessons = _that_fit({e.id: lesson(e) for e in examples}, context_window(model, tokenizer))
        if training.lora:
            head = set(model.parameters()) - set(model.base_model.parameters())
            model = with_lora(model, training.lora)
            for weights in head if source.family == "classifier" else ():
                weights.requires_grad_()

        def prepared(example: Example, _: np.random.Generator) -> Lesson:
            return lessons[example.id]

        log = fit(
            model, [e for e in examples if e.id in lessons], prepared, training, hardware, "Training the predictor"
        )
        if training.lora and source.family == "classifier":
            model = model.merge_and_unload()  # an adapter alone would lose the new head
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return log

    return find_or_train("predictor", recipe, train)


def _causal(
    name: str, encoder: PromptEncoder, task: Task, training: Training, hardware: Hardware
) -> tuple[Any, Callable[[Example], Lesson]]:
    label_ids = encoder.label_ids(task.labels, task.columns)
    model = load_model(name, "causal", weights_dtype(training, hardware))

    def lesson(example: Example) -> Lesson:
        return continuation(encoder.encode(example.fields).row.ids, label_ids[example.label or 0])

    return model, lesson


def _classifier(name: str, tokenizer: Any, task: Task) -> tuple[Any, Callable[[Example], Lesson]]:
    labels = {"id2label": dict(enumerate(task.labels)), "label2id": {label: i for i, label in enumerate(task.labels)}}
    model = load_model(name, "classifier", torch.float32, new_head=True, **labels)
    ensure_pad_id(model, tokenizer)
    encoder, has_types = ClassifierEncoder(tokenizer), takes_token_types(model, tokenizer)

    def lesson(example: Example) -> Lesson:
        row = encoder.encode(example.fields).row
        return Lesson(row.ids, [example.label or 0], types=row.types if has_types else ())

    return model, lesson


def _that_fit(lessons: dict[str, Lesson], window: int) -> dict[str, Lesson]:
    fitting = {id_: lesson for id_, lesson in lessons.items() if 0 < len(lesson.ids) <= window}
    if not fitting:
        raise UserError(f"No training text fits the model's {window} tokens. Use a model with a longer window.")
    if len(fitting) < len(lessons):
        note(f"Left out of training: {len(lessons) - len(fitting):,} texts that don't fit the model's {window} tokens.")
    return fitting
