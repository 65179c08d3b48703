"""All that a method could leave changed in a model."""

from typing import Any

import torch

from cfbench.attribution.item import Probe
from cfbench.models.loading import weights_digest
from cfbench.predictors.base import Predictor
from cfbench.predictors.encoding import Encoded

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def state_of(predictor: Predictor, encoded: Encoded) -> dict[str, Any]:
    model = predictor.model
    parts = list(model.modules())
    state = {
        "its weights": weights_digest(model),
        "which weights learn": [(weights.requires_grad, weights.grad is None) for weights in model.parameters()],
        "its layers": [(id(part), type(part), vars(part).get("forward")) for part in parts],
        "training mode": [part.training for part in parts],
        # Asked for attentions or hidden states, transformers installs idle hooks of its own for good.
        "its hooks": [
            hook
            for part in parts
            for kind in _HOOKS
            for hook in getattr(part, kind).values()
            if not str(getattr(hook, "__module__", "")).startswith("transformers.")
        ],
        "its configuration": (model.config.to_dict(), model.config._attn_implementation),
        "torch's gradient mode": torch.is_grad_enabled(),
    }
    # These show a patch of a class or a function, which the model doesn't hold.
    try:
        state["its scores"] = predictor.scores([encoded.row]).tolist()
        state["its gradients"] = predictor.gradients([Probe(encoded, lambda scores: scores[0])])[0].tolist()
    except Exception:  # after a patch it can fail in any way
        state |= {"its scores": None, "its gradients": None}
    return state


def changes(before: dict[str, Any], predictor: Predictor, encoded: Encoded) -> str:
    return ", ".join(name for name, now in state_of(predictor, encoded).items() if now != before[name])
