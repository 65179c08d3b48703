"""Fine-tuning a predictor: a causal model on the label's tokens alone, or a classifier's head and body."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cfbench.config.profile import PredictorSpec, Training
from cfbench.config.task import Task
from cfbench.core.console import note
from cfbench.core.errors import UserError
from cfbench.core.processes import ProcessGroup
from cfbench.core.text import Example
from cfbench.models.finetuning import add_words, with_lora
from cfbench.models.hardware import Hardware
from cfbench.models.loading import context_window, load_model, load_tokenizer, takes_token_types
from cfbench.models.trained import TrainingJob, make_recipe, require_labels
from cfbench.models.training import TrainingExample, continuation, fit, weights_dtype
from cfbench.predictors.classifier import ensure_pad_id
from cfbench.predictors.encoding import ClassifierEncoder, PromptEncoder
from cfbench.predictors.prompts import build_prompt, question_and_answer
from cfbench.predictors.source import resolve_source


def train_predictor(
    job: TrainingJob, task: Task, hardware: Hardware, processes: ProcessGroup, folder: Path
) -> dict[str, Any]:
    """A causal model under LoRA with no new words is saved as an adapter, and any other whole."""
    training, base, is_causal = job.training, job.recipe["model"], job.recipe["family"] == "causal"
    torch.manual_seed(training.seed)
    tokenizer = load_tokenizer(base)
    if is_causal:
        encoder = PromptEncoder(tokenizer, build_prompt(task, job.recipe["prompt_style"], tokenizer))
        model, lesson = _causal(base, encoder, task, training, hardware)
    else:
        model, lesson = _classifier(base, tokenizer, task)
    add_words(model, tokenizer, new_words := job.recipe.get("new_words", ()))
    lessons = _that_fit({e.id: lesson(e) for e in job.examples}, context_window(model, tokenizer))
    if training.lora:
        head = set(model.parameters()) - set(model.base_model.parameters())
        model = with_lora(model, training.lora)
        for weights in () if is_causal else head:
            weights.requires_grad_()
    job = replace(job, examples=[example for example in job.examples if example.id in lessons])
    log = fit(model, job, lambda example, _: lessons[example.id], hardware, processes)
    if processes.is_leader:
        # A classifier's adapter alone would lose the new head, and any adapter the new words.
        (model.merge_and_unload() if training.lora and (new_words or not is_causal) else model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return log


def _causal(
    name: str, encoder: PromptEncoder, task: Task, training: Training, hardware: Hardware
) -> tuple[Any, Callable[[Example], TrainingExample]]:
    label_ids = encoder.label_ids(task.labels, task.columns)
    model = load_model(name, "causal", weights_dtype(training, hardware))

    def lesson(example: Example) -> TrainingExample:
        return continuation(encoder.encode(example.fields).row.ids, label_ids[example.label or 0])

    return model, lesson


def _classifier(name: str, tokenizer: Any, task: Task) -> tuple[Any, Callable[[Example], TrainingExample]]:
    labels = {"id2label": dict(enumerate(task.labels)), "label2id": {label: i for i, label in enumerate(task.labels)}}
    model = load_model(name, "classifier", torch.float32, new_head=True, **labels)
    ensure_pad_id(model, tokenizer)
    encoder, has_types = ClassifierEncoder(tokenizer), takes_token_types(model, tokenizer)

    def lesson(example: Example) -> TrainingExample:
        row = encoder.encode(example.fields).row
        return TrainingExample(row.ids, [example.label or 0], types=row.types if has_types else ())

    return model, lesson


def _that_fit(lessons: dict[str, TrainingExample], window: int) -> dict[str, TrainingExample]:
    fitting = {id_: lesson for id_, lesson in lessons.items() if 0 < len(lesson.ids) <= window}
    if not fitting:
        raise UserError(f"No training text fits the model's {window} tokens. Use a model with a longer window.")
    if len(fitting) < len(lessons):
        note(f"Left out of training: {len(lessons) - len(fitting):,} texts that don't fit the model's {window} tokens.")
    return fitting


def predictor_training_job(spec: PredictorSpec, task: Task, examples: list[Example], dtype: str) -> TrainingJob:
    assert spec.training is not None
    source = resolve_source(spec)
    require_labels(examples, "A predictor")
    if source.adapter:
        raise UserError(f"{source.adapter} is an adapter. Fine-tune from a whole model, such as {source.model}.")
    # An adapter stores its model's name, which must still lead there from another working directory.
    base = str(Path(source.model).resolve()) if Path(source.model).is_dir() else source.model
    recipe = make_recipe(base, spec.training, task, examples, dtype) | {"family": source.family}
    if source.family == "causal":
        recipe |= {"prompt_style": source.prompt, "prompt": list(question_and_answer(task, source.prompt))}
    return TrainingJob("predictor", spec, spec.training, examples, recipe)
