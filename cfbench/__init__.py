"""Rank attribution methods by how few words a counterfactual editor needs to flip a prediction."""

from cfbench.attribution.item import Item
from cfbench.attribution.registry import Passes, method
from cfbench.errors import UserError

__version__ = "0.1.0"
__all__ = ["Item", "Passes", "UserError", "method"]
