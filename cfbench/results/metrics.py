"""Every figure, as a pure function of records."""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import fsum
from typing import Any, NamedTuple

import numpy as np

from cfbench.digests import keyed_rng
from cfbench.results.schema import LEVELS, Figures, Record

RESAMPLES = 2000


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float]


def estimate(values: Sequence[float]) -> Estimate:
    """The mean, with a 95% percentile bootstrap interval over examples that doesn't depend on their order."""
    distinct, counts = np.unique(values, return_counts=True)
    # A resample is only how often each value was drawn, which keeps this fast for any number of examples.
    drawn = keyed_rng("bootstrap").multinomial(len(values), counts / len(values), size=RESAMPLES)
    low, high = np.percentile(drawn @ distinct / len(values), [2.5, 97.5])
    return Estimate(float(np.mean(values)), (float(low), float(high)))


def first_flip_level(record: Record, strategy: str) -> int:
    return record.strategies[strategy].flipped_at or LEVELS[-1]


def figures(records: Sequence[Record], strategy: str) -> Figures:
    searches = [record.strategies[strategy] for record in records]
    flips = [search.flipped_at for search in searches]
    steps = [step for search in searches for step in search.steps]
    mask_percent = estimate([first_flip_level(record, strategy) for record in records])
    flip_rate = estimate([100 * (flip is not None) for flip in flips])
    return Figures(
        mask_percent=mask_percent.mean,
        mask_percent_ci=mask_percent.interval,
        flip_rate=flip_rate.mean,
        flip_rate_ci=flip_rate.interval,
        flip_curve={level: 100 * sum(flip <= level for flip in flips if flip) / len(flips) for level in LEVELS},
        changed_other_text=100 * sum(not step.kept_unselected for step in steps) / max(1, len(steps)),
        unscored_steps=sum(step.margin is None for step in steps),
    )


def gain(records: Sequence[Record], baseline: Sequence[Record], strategy: str) -> Estimate:
    """The baseline's mask_percent minus the method's, paired by example."""
    levels = {record.id: first_flip_level(record, strategy) for record in baseline}
    return estimate([levels[record.id] - first_flip_level(record, strategy) for record in records])


def macro_f1(gold: Sequence[Hashable], predicted: Sequence[Hashable]) -> float:
    """Over the labels that occur on either side."""
    right = Counter(one for one, other in zip(gold, predicted, strict=True) if one == other)
    totals = Counter([*gold, *predicted])
    return fsum(2 * right[label] / total for label, total in totals.items()) / len(totals)


def summary_figures(records: Sequence[Record], labels: Sequence[str]) -> dict[str, Any]:
    """The keys of a summary that follow from its records."""
    gold, predicted = Counter(record.gold for record in records), Counter(record.target for record in records)
    return {
        "n": len(records),
        "failures": sum(record.scores is None for record in records),
        "accuracy": sum(record.target == record.gold for record in records) / len(records),
        "macro_f1": macro_f1([record.gold for record in records], [record.target for record in records]),
        "results": {strategy: figures(records, strategy) for strategy in records[0].strategies},
        "label_balance": {label: {"gold": gold[label], "predicted": predicted[label]} for label in labels},
    }
