"""Fine-tuning an editor or a generator to restore randomly masked text, given its label."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cfbench.config.profile import EditorSpec, GeneratorSpec
from cfbench.config.task import Task
from cfbench.core.errors import UserError
from cfbench.core.processes import ProcessGroup
from cfbench.core.text import Example, editable
from cfbench.data.examples import word_count
from cfbench.editors.formats import MASK, SEPARATOR, CausalFormat, Context, MaskedFormat, cues_for
from cfbench.models.finetuning import add_words, make_room, with_lora
from cfbench.models.hardware import Hardware
from cfbench.models.loading import load_model, load_tokenizer
from cfbench.models.trained import (
    TrainingJob,
    make_recipe,
    require_labels,
)
from cfbench.models.training import TrainingExample, continuation, fit, weights_dtype

EDITOR_SHARE = (0.05, 0.5)  # of the tokens that are masked
GENERATOR_SHARE = (0.15, 0.15)


def train_editor(
    job: TrainingJob, task: Task, hardware: Hardware, processes: ProcessGroup, folder: Path
) -> dict[str, Any]:
    """It is saved as a whole model: LoRA adapters are merged, so added tokens can't get lost."""
    spec, training = job.spec, job.training
    assert isinstance(spec, EditorSpec | GeneratorSpec)
    torch.manual_seed(training.seed)
    tokenizer = load_tokenizer(spec.model)
    model = load_model(spec.model, spec.family, weights_dtype(training, hardware))
    add_words(model, tokenizer, job.recipe.get("new_words", ()))
    if spec.kind == "causal":
        add_editing_tokens(model, tokenizer)
        lesson = partial(causal_example, CausalFormat(model, tokenizer, cues_for(spec, task), spec.window))
    else:
        form = MaskedFormat(model, tokenizer, cues_for(spec, task), spec.window)
        lesson = partial(masked_example, form, share=EDITOR_SHARE if isinstance(spec, EditorSpec) else GENERATOR_SHARE)
    if training.lora:
        model = with_lora(model, training.lora, embeddings=spec.kind == "causal")
    log = fit(model, job, lesson, hardware, processes)
    if processes.is_leader:
        (model.merge_and_unload() if training.lora else model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return log


@torch.no_grad()
def add_editing_tokens(model: Any, tokenizer: Any) -> None:
    """Each new token starts as the text that comes closest to its job, which a short training can build on."""
    starts = {MASK: " ___", SEPARATOR: "\n\n"}
    start_ids = {token: tokenizer.encode(text, add_special_tokens=False) for token, text in starts.items()}
    tokenizer.add_tokens(list(starts), special_tokens=True)
    embeddings = make_room(model, tokenizer)
    for token, ids in start_ids.items():
        embeddings[tokenizer.convert_tokens_to_ids(token)] = embeddings[ids or slice(None)].mean(0)


def causal_example(form: CausalFormat, example: Example, rng: np.random.Generator) -> TrainingExample:
    ids, _, masked, context = _masked_at_random(form, example, rng, EDITOR_SHARE)
    return continuation(form.opening(masked, example.label or 0, context), [*ids, form.end])


def masked_example(
    form: MaskedFormat, example: Example, rng: np.random.Generator, share: tuple[float, float]
) -> TrainingExample:
    ids, places, masked, context = _masked_at_random(form, example, rng, share)
    row, offset = form.row(masked, (example.label or 0) if form.label_count > 1 else 0, context)
    return TrainingExample(row, [ids[i] for i in places], [offset + i for i in places])


def _masked_at_random(
    form: CausalFormat | MaskedFormat, example: Example, rng: np.random.Generator, share: tuple[float, float]
) -> tuple[list[int], Sequence[int], list[int], Context]:
    """One window of one field: its ids, the places drawn, the ids with masks in those places, and the other fields."""
    fields = editable(example.fields)
    field = list(fields)[rng.integers(len(fields))]
    ids = [token.id for token in form.tokens(fields[field])] or [form.mask]
    start = rng.integers(max(0, len(ids) - form.window) + 1)
    ids = ids[start : start + form.window]
    count = max(1, round(rng.uniform(*share) * len(ids)))
    places = sorted(rng.choice(len(ids), count, replace=False).tolist())
    masked = [form.mask if i in places else id_ for i, id_ in enumerate(ids)]
    return ids, places, masked, form.context(fields, field)


def editor_training_job(
    spec: EditorSpec | GeneratorSpec, task: Task, examples: list[Example], dtype: str
) -> TrainingJob:
    assert spec.training is not None
    if spec.kind != "mlm":
        require_labels(examples, f"A {spec.kind} {spec.role}")
    examples = [example for example in examples if word_count(example.fields) >= task.min_editor_words]
    if not examples:
        raise UserError(f"No training text of '{task.task}' has {task.min_editor_words} words. Lower min_editor_words.")
    recipe = make_recipe(spec.model, spec.training, task, examples, dtype) | {"kind": spec.kind, "window": spec.window}
    if links := cues_for(spec, task).between:
        recipe["between"] = links
    return TrainingJob(f"{spec.kind}-{spec.role}", spec, spec.training, examples, recipe)
