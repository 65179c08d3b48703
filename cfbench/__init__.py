"""Rank attribution methods by how few words a counterfactual editor needs to flip a prediction."""

import importlib
from typing import TYPE_CHECKING, Any

from cfbench.core.errors import UserError

if TYPE_CHECKING:
    from cfbench.api import Evaluation, Explanation, evaluate, explain
    from cfbench.attribution.item import Item
    from cfbench.attribution.registry import Passes, method
    from cfbench.results.answer import Answer

__version__ = "0.1.0"
__all__ = ["Answer", "Evaluation", "Explanation", "Item", "Passes", "UserError", "evaluate", "explain", "method"]
_HOMES = {
    "Answer": "results.answer",
    "Evaluation": "api",
    "Explanation": "api",
    "Item": "attribution.item",
    "Passes": "attribution.registry",
    "evaluate": "api",
    "explain": "api",
    "method": "attribution.registry",
}


def __getattr__(name: str) -> Any:
    """On first use, so that `cfbench --help` waits for neither NumPy nor pydantic."""
    if name not in _HOMES:
        raise AttributeError(f"module 'cfbench' has no attribute '{name}'")
    return getattr(importlib.import_module(f"cfbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
