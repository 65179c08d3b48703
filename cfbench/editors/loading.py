"""From a profile's editor settings to an editor that is ready to use."""

from collections.abc import Callable
from pathlib import Path

from cfbench.config.profile import EditorSpec
from cfbench.config.task import Task
from cfbench.editors.base import Editor
from cfbench.editors.causal import CausalEditor
from cfbench.editors.formats import CausalFormat, MaskedFormat, label_cues
from cfbench.editors.free import FreeEditor
from cfbench.editors.masked import MaskedEditor
from cfbench.errors import UserError
from cfbench.models.hardware import Hardware
from cfbench.models.loading import (
    for_inference,
    is_causal,
    is_classifier,
    load_config,
    load_model,
    load_tokenizer,
    weights_digest,
)
from cfbench.text import Example
from cfbench.training.editors import trained_editor
from cfbench.training.store import read_manifest


def load_editor(spec: EditorSpec, task: Task, hardware: Hardware, training: Callable[[], list[Example]]) -> Editor:
    """An editor that needs training is trained, unless the cache has it. `training` gives the training split."""
    name = str(trained_editor(spec, task, training(), hardware)) if spec.training else spec.model
    manifest = read_manifest(Path(name))
    tokenizer = load_tokenizer(name)
    model = load_model(name, spec.family, hardware.dtype)
    weights = weights_digest(model)
    model = for_inference(model, hardware.device)
    cues = [task.cues[label] for label in task.labels] if spec.kind == "prompted" else label_cues(task.labels)
    editor: Editor
    if spec.kind == "causal":
        kind = FreeEditor if spec.decoding == "free" else CausalEditor
        editor = kind(model, CausalFormat(model, tokenizer, cues, spec.window), spec, hardware)
    else:
        editor = MaskedEditor(model, MaskedFormat(model, tokenizer, cues, spec.window), spec, hardware)
    editor.identity = spec.model_dump(exclude={"parameters", "training"}) | {
        "cues": cues,
        "weights": weights,
        "trained": manifest and manifest["recipe"],
    }
    return editor


def check_editor(spec: EditorSpec) -> None:
    """Refuse a model that can't be this kind of editor, from its small files alone."""
    config, tokenizer = load_config(spec.model), load_tokenizer(spec.model)
    if spec.family == "causal":
        fits = is_causal(config) and tokenizer.eos_token is not None
    else:
        fits = tokenizer.mask_token is not None and not is_causal(config) and not is_classifier(config)
    if not fits:
        raise UserError(f"A {spec.kind} editor needs a {spec.family} language model, and {spec.model} is none.")
