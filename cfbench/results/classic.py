"""Comprehensiveness, sufficiency and the change of margin, for one example. They need all five levels."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from cfbench.names import ALONE
from cfbench.results.schema import LEVELS, Record, Step


class Metric(NamedTuple):
    by_level: Callable[[Record, str], list[float] | None]  # None where it was not measured
    higher_is_better: bool
    normalised: str = ""  # its name among the bounds

    def of(self, record: Record, strategy: str) -> float | None:
        """The mean over the levels: the AOPC. A normalised one is None where all orders score alike."""
        if (values := self.by_level(record, strategy)) is None:
            return None
        if not self.normalised:
            return fmean(values)
        bounds = record.strategies[strategy].bounds
        low, high = getattr(bounds, self.normalised) if bounds else (0, 0)
        if high <= low:
            return None
        if record.scores is None:
            return float(not self.higher_is_better)
        # A method may find an order that the beam missed, and then sets the bound itself.
        return min(1.0, max(0.0, (fmean(values) - low) / (high - low)))


def has_all_levels(record: Record, strategy: str) -> bool:
    return record.scores is None or len(record.strategies[strategy].steps) == len(LEVELS)


def comprehensiveness(record: Record, strategy: str) -> list[float] | None:
    """p(x) - p(x without the top units). A failure changes nothing."""
    if record.probability is None or not has_all_levels(record, strategy):
        return None
    return _falls(record.probability, record.strategies[strategy].steps, unscored=0)


def sufficiency(record: Record, strategy: str) -> list[float] | None:
    """p(x) - p(the top units alone). A failure loses all."""
    if record.probability is None or (walk := record.strategies[strategy].controls.get(ALONE)) is None:
        return None
    return _falls(record.probability, walk.steps, unscored=record.probability)


def margin_change(record: Record, strategy: str) -> list[float] | None:
    if not has_all_levels(record, strategy):
        return None
    steps = record.strategies[strategy].steps
    return [0 if step.margin is None else step.margin - record.margin for step in steps] or [0] * len(LEVELS)


def _falls(before: float, steps: Sequence[Step], unscored: float) -> list[float] | None:
    if any(step.probability is None and step.margin is not None for step in steps):
        return None  # the file has margins alone
    falls = [unscored if step.probability is None else before - step.probability for step in steps]
    return falls or [unscored] * len(LEVELS)


METRICS = {
    "comprehensiveness": Metric(comprehensiveness, True),
    "sufficiency": Metric(sufficiency, False),
    "normalised_comprehensiveness": Metric(comprehensiveness, True, "comprehensiveness"),
    "normalised_sufficiency": Metric(sufficiency, False, "sufficiency"),
    "margin_change": Metric(margin_change, False),
}
