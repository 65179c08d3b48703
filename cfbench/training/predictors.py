"""Fine-tuning a predictor: a causal model on the label's tokens alone, or a classifier's head and body."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cfbench.config.profile import Training
from cfbench.config.task import Task
from cfbench.console import note
from cfbench.errors import UserError
from cfbench.execution.team import Team
from cfbench.models.hardware import Hardware
from cfbench.models.loading import context_window, load_model, load_tokenizer, takes_token_types
from cfbench.predictors.classifier import ensure_pad_id
from cfbench.predictors.encoding import ClassifierEncoder, PromptEncoder
from cfbench.predictors.prompts import build_prompt
from cfbench.text import Example
from cfbench.training.lessons import Lesson, continuation
from cfbench.training.loop import fit, weights_dtype
from cfbench.training.lora import with_lora
from cfbench.training.new_words import add_words
from cfbench.training.recipes import Course


def train_predictor(course: Course, task: Task, hardware: Hardware, team: Team, folder: Path) -> dict[str, Any]:
    """A causal model under LoRA with no new words is saved as an adapter, and any other whole."""
    training, base, is_causal = course.training, course.recipe["model"], course.recipe["family"] == "causal"
    torch.manual_seed(training.seed)
    tokenizer = load_tokenizer(base)
    if is_causal:
        encoder = PromptEncoder(tokenizer, build_prompt(task, course.recipe["prompt_style"], tokenizer))
        model, lesson = _causal(base, encoder, task, training, hardware)
    else:
        model, lesson = _classifier(base, tokenizer, task)
    add_words(model, tokenizer, new_words := course.recipe.get("new_words", ()))
    lessons = _that_fit({e.id: lesson(e) for e in course.examples}, context_window(model, tokenizer))
    if training.lora:
        head = set(model.parameters()) - set(model.base_model.parameters())
        model = with_lora(model, training.lora)
        for weights in () if is_causal else head:
            weights.requires_grad_()
    course = replace(course, examples=[example for example in course.examples if example.id in lessons])
    log = fit(model, course, lambda example, _: lessons[example.id], hardware, team)
    if team.leads:
        # A classifier's adapter alone would lose the new head, and any adapter the new words.
        (model.merge_and_unload() if training.lora and (new_words or not is_causal) else model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return log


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
