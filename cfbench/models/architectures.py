"""The architectures that support backward rules (as in AttnLRP and DecompX), and the layers that the rules patch.

To support another architecture, add its `model_type` to ARCHITECTURES. Other methods need no entry here.
"""

from typing import Any, NamedTuple

from cfbench.core.errors import UserError


class Architecture(NamedTuple):
    """Names an architecture's layers by the ends of their dotted module names, such as "mlp.act_fn"."""

    activation: str  # the feed-forward activation, of which each block has one
    gated: str = ""  # in a gated feed-forward network, the layer that receives gate * value
    gain_offset: float = 0.0  # what the model adds to a normalisation layer's weight before it scales by it
    pooling: tuple[str, str, str] | None = None  # the head's hidden layer, torch activation and output layer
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
    """Return the model's entry in ARCHITECTURES, or raise a UserError if the entry doesn't describe it in full.

    Call this before patching anything, so that a model is never left half patched.
    """
    name = model.config.model_type
    if name not in ARCHITECTURES:
        raise UserError(f"This method has no rules for the architecture '{name}', only for: {', '.join(KNOWN)}.")
    architecture, layers = ARCHITECTURES[name], model.config.num_hidden_layers
    model_class = type(model.get_base_model() if hasattr(model, "get_base_model") else model)  # inside a PEFT wrapper
    per_block = filter(None, [architecture.activation, architecture.gated, *architecture.matching])
    if not model_class.__module__.startswith("transformers.models.") or any(
        len(parts(model, ending)) != layers for ending in per_block
    ):
        raise UserError(
            f"{model_class.__name__} is not built like transformers' own '{name}', so its rules don't apply."
        )
    return architecture


def parts(model: Any, *endings: str) -> list[Any]:
    """Return the model's modules whose dotted names end with any of `endings`."""
    dotted = tuple(f".{ending}" for ending in endings)
    return [module for name, module in model.named_modules() if f".{name}".endswith(dotted)]
