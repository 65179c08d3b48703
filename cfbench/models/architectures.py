"""Where each known architecture keeps the parts that rules apply to. Parts go by the ends of their dotted names."""

from typing import Any, NamedTuple

from cfbench.core.errors import UserError


class Architecture(NamedTuple):
    activation: str  # one in each block
    gated: str = ""  # the layer that takes a gated feed-forward part's product
    gain_offset: float = 0.0  # added to a norm's weight
    pooling: tuple[str, str, str] | None = None  # a head's layer, its activation in torch, and the layer after that
    matching: tuple[str, ...] = ()  # an encoder's query and key layers

    @property
    def is_encoder(self) -> bool:
        return bool(self.matching)


_LLAMA = Architecture("mlp.act_fn", gated="mlp.down_proj")
_GEMMA = _LLAMA._replace(gain_offset=1.0)
_GPT = Architecture("mlp.act")
_BERT = Architecture(
    "intermediate_act_fn", pooling=("pooler.dense", "tanh", "classifier"), matching=("self.query", "self.key")
)
_ROBERTA = _BERT._replace(pooling=("classifier.dense", "tanh", "classifier.out_proj"))

ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gpt2": _GPT,
    "gpt_neox": _GPT,
    "gptj": _GPT,
    "bert": _BERT,
    "distilbert": Architecture(
        "ffn.activation", pooling=("pre_classifier", "relu", "classifier"), matching=("q_lin", "k_lin")
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
KNOWN = tuple(ARCHITECTURES)
ENCODERS = tuple(name for name, architecture in ARCHITECTURES.items() if architecture.is_encoder)


def architecture_of(model: Any) -> Architecture:
    """Refuses a model that the table doesn't describe in full, before anything is patched."""
    name = model.config.model_type
    if name not in ARCHITECTURES:
        raise UserError(f"There are no rules for the architecture '{name}', only for: {', '.join(KNOWN)}.")
    architecture, layers = ARCHITECTURES[name], model.config.num_hidden_layers
    own_class = type(model.get_base_model() if hasattr(model, "get_base_model") else model)  # inside a PEFT wrapper
    each_block = filter(None, [architecture.activation, architecture.gated, *architecture.matching])
    if not own_class.__module__.startswith("transformers.models.") or any(
        len(parts(model, ending)) != layers for ending in each_block
    ):
        raise UserError(f"{own_class.__name__} is not built like transformers' own '{name}', so its rules don't apply.")
    return architecture


def parts(model: Any, *endings: str) -> list[Any]:
    dotted = tuple(f".{ending}" for ending in endings)
    return [part for name, part in model.named_modules() if f".{name}".endswith(dotted)]
