"""From a profile's editor settings to an editor that is ready to use."""

from cfbench.config.profile import EditorSpec
from cfbench.config.task import Task
from cfbench.editors.base import Editor
from cfbench.editors.causal import CausalEditor
from cfbench.editors.cues import editor_cues
from cfbench.editors.formats import CausalFormat, MaskedFormat
from cfbench.editors.free import FreeEditor
from cfbench.editors.masked import MaskedEditor
from cfbench.errors import UserError
from cfbench.models.files import is_causal, is_classifier, model_config
from cfbench.models.hardware import Hardware
from cfbench.models.loading import load_model, load_tokenizer, weights_digest
from cfbench.models.placing import for_inference


def load_editor(spec: EditorSpec, name: str, task: Task, hardware: Hardware) -> tuple[Editor, str]:
    """The editor with its weights' digest. `name` is the settings' model, or the folder that it was trained into."""
    tokenizer = load_tokenizer(name)
    model = load_model(name, spec.family, hardware.dtype)
    weights = weights_digest(model)
    model = for_inference(model, hardware)
    cues = editor_cues(spec, task)
    if spec.kind != "causal":
        return MaskedEditor(model, MaskedFormat(model, tokenizer, cues, spec.window), spec, hardware), weights
    kind = FreeEditor if spec.decoding == "free" else CausalEditor
    return kind(model, CausalFormat(model, tokenizer, cues, spec.window), spec, hardware), weights


def check_editor(spec: EditorSpec) -> None:
    """Refuse a model that can't be this kind of editor, from its small files alone."""
    config, tokenizer = model_config(spec.model), load_tokenizer(spec.model)
    if spec.family == "causal":
        fits = is_causal(config) and tokenizer.eos_token is not None
    else:
        fits = tokenizer.mask_token is not None and not is_causal(config) and not is_classifier(config)
    if not fits:
        raise UserError(f"A {spec.kind} editor needs a {spec.family} language model, and {spec.model} is none.")
