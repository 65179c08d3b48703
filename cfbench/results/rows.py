"""A finding is a list of flat rows, which JSON, CSV, tables and figures are all made from."""

import math
from typing import Any

from cfbench.results.boards import Board
from cfbench.results.comparisons import Comparison
from cfbench.results.statistics import Estimate

Finding = dict[str, Any]
Findings = dict[str, list[Finding]]


def place(board: Board) -> Finding:
    return {"task": board.task, "predictor": board.predictor, "setup": board.id}


def with_interval(name: str, found: Estimate | tuple[float, tuple[float, float]] | None) -> Finding:
    mean, (low, high) = found or (None, (None, None))
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


def tested(comparison: Comparison | None) -> Finding:
    test = {key: getattr(comparison, key, None) for key in ("p_value", "p_uncorrected", "significant")}
    return with_interval("gain", comparison.gain if comparison else None) | test


def number(value: Any) -> float | None:
    """JSON has no NaN."""
    return None if math.isnan(value) else float(value)
