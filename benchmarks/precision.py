"""python -m benchmarks.precision"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import click
import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from benchmarks.showing import print_table
from cfbench.config.profile import EditorSpec
from cfbench.config.task import TaskIndex
from cfbench.core.processes import ProcessGroup
from cfbench.core.text import Example
from cfbench.data.examples import in_seeded_order, load_split, training_examples
from cfbench.editors.base import Editor, EditRequest
from cfbench.editors.loading import load_editor
from cfbench.editors.training import editor_training_job, train_editor
from cfbench.models import heads
from cfbench.models.hardware import choose_hardware
from cfbench.models.loading import load_tokenizer
from cfbench.models.trained import find_or_train
from cfbench.predictors.encoding import ClassifierEncoder

CAUSAL, MASKED = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
SELECTED_SHARE = 0.2


class EmulatedProducts(TorchFunctionMode):
    """Multiplies bfloat16 matrices as a GPU does: the sum is kept in float32, and rounded once at the end.

    On a CPU without bfloat16 instructions, torch's own kernels are far slower. All other operations are torch's own.
    """

    def __torch_function__(self, function: Callable[..., Any], types: Any, given: Any = (), named: Any = None) -> Any:
        if function not in (F.linear, torch.addmm) or given[0].dtype != torch.bfloat16:
            return function(*given, **(named or {}))
        return function(*(None if one is None else one.float() for one in given)).bfloat16()


@click.command()
@click.option("--limit", default=100, show_default=True, type=click.IntRange(min=1), help="SST-2 sentences.")
@click.option("--steps", default=20, show_default=True, type=click.IntRange(min=1), help="To train the causal editor.")
@click.option("--device", default="cpu", show_default=True)
def main(limit: int, steps: int, device: str) -> None:
    """Count the edits that differ between float32 and bfloat16, with the output layer in either type."""
    (task,) = TaskIndex().load(["sst2"])
    examples = in_seeded_order(load_split(task, task.test_split, None).examples, 0)[:limit]
    requests = _requests(examples)
    training = {"steps": steps, "batch_size": 8, "learning_rate": 2e-4}
    causal = EditorSpec.model_validate({"kind": "causal", "model": CAUSAL, "guidance": 2, "training": training})
    prompted = EditorSpec(kind="prompted", model=MASKED, guidance=3)
    job = editor_training_job(causal, task, training_examples(task), "float32")
    trained = find_or_train(job, partial(train_editor, job, task, choose_hardware(device, "float32"), ProcessGroup()))

    rows = []
    for spec, name in ((causal, str(trained)), (prompted, MASKED)):
        exact = cast(Editor, load_editor(spec, name, task, choose_hardware(device, "float32"))[0]).edit(requests)
        with EmulatedProducts() if device == "cpu" else nullcontext():
            editor = cast(Editor, load_editor(spec, name, task, choose_hardware(device, "bfloat16"))[0])
            with patch.object(heads, "HALF_PRECISION", ()):  # the output layer is left as the model has it
                rounded = editor.edit(requests)
            found = (rounded, editor.edit(requests))
        counts = [sum(one != other for one, other in zip(exact, edits, strict=True)) for edits in found]
        rows.append([f"{spec.kind}, {spec.model}", *map(str, counts)])
    title = f"Of {len(requests)} edits in bfloat16, those that differ from float32's"
    print_table(title, ["editor", "output layer in bfloat16", "output layer in float32"], rows)


def _requests(examples: list[Example]) -> list[EditRequest]:
    """A random fifth of each sentence's tokens is to be edited toward the other label."""
    encoder, rng = ClassifierEncoder(load_tokenizer(MASKED)), np.random.default_rng(0)
    requests = []
    for example in examples:
        units, label = encoder.encode(example.fields).units, example.label or 0
        chosen = sorted(rng.choice(len(units), max(1, round(SELECTED_SHARE * len(units))), replace=False))
        requests.append(EditRequest(example.fields, [units[i] for i in chosen], 1 - label, label))
    return requests


if __name__ == "__main__":
    main()
