"""Every figure, as a pure function of records."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Sequence
from math import fsum, sqrt
from statistics import fmean
from typing import Any

import numpy as np

from cfbench.results import edits
from cfbench.results.classic import METRICS, Metric
from cfbench.results.schema import LEVELS, Classic, Figures, Record, first_flip_levels
from cfbench.results.statistics import estimate, share

ONE_SIDED_Z = 1.645  # 95%


def figures(records: Sequence[Record], strategy: str) -> Figures:
    searches = [record.strategies[strategy] for record in records]
    flips = [search.flipped_at for search in searches]
    steps = [step for search in searches for step in search.steps]
    mask_percent = estimate(first_flip_levels(records, strategy))
    flip_rate = share(sum(flip is not None for flip in flips), len(flips))
    unchanged = [step.unchanged for step in steps if step.unchanged is not None]
    classic = {name: _classic(metric, records, strategy) for name, metric in METRICS.items() if steps}
    return Figures(
        mask_percent=mask_percent.mean,
        mask_percent_ci=mask_percent.interval,
        flip_rate=flip_rate.mean,
        flip_rate_ci=flip_rate.interval,
        flip_curve=flip_curve(flips),
        changed_other_text=100 * sum(not step.kept_unselected for step in steps) / max(1, len(steps)),
        changed_nothing=100 * fmean(unchanged) if unchanged else None,
        steps=len(steps),
        unscored_steps=sum(step.margin is None for step in steps),
        fitness=edits.fitness(records, strategy),
        out_of_distribution=edits.out_of_distribution(records, strategy),
        classic={name: found for name, found in classic.items() if found},
    )


def flip_curve(flips: Sequence[int | None]) -> dict[int, float]:
    flipped = sorted(filter(None, flips))
    return {level: 100 * bisect_right(flipped, level) / len(flips) for level in LEVELS}


def _classic(metric: Metric, records: Sequence[Record], strategy: str) -> Classic | None:
    """Only where all examples have it: those whose search happened to go through all levels are the hard ones."""
    curves = [metric.by_level(record, strategy) for record in records]
    if None in curves:
        return None
    if not (values := [value for record in records if (value := metric.of(record, strategy)) is not None]):
        return None
    by_level = {} if metric.normalised else dict(zip(LEVELS, np.array(curves).mean(0).tolist(), strict=True))
    return Classic(**estimate(values)._asdict(), examples=len(values), by_level=by_level)


def macro_f1(gold: Sequence[Hashable], predicted: Sequence[Hashable]) -> float:
    """Over the labels that occur on either side."""
    right = Counter(one for one, other in zip(gold, predicted, strict=True) if one == other)
    totals = Counter([*gold, *predicted])
    return fsum(2 * right[label] / total for label, total in totals.items()) / len(totals)


def beats_chance(pairs: Sequence[tuple[Hashable, Hashable]]) -> bool:
    """Of gold and predicted labels: by accuracy against the commonest label's share, or by the mean recall."""
    n, gold = len(pairs), Counter(label for label, _ in pairs)
    accuracy, majority = sum(label == target for label, target in pairs) / n, max(gold.values()) / n
    # Where one label dominates, a good predictor may hardly beat it in accuracy, but does on the rarer labels.
    recall = sum(1 / gold[label] for label, target in pairs if label == target) / len(gold)
    recall_error = sqrt(sum((len(gold) - 1) / count for count in gold.values())) / len(gold) ** 2
    return (
        accuracy > majority + ONE_SIDED_Z * sqrt(majority * (1 - majority) / n)
        or recall > 1 / len(gold) + ONE_SIDED_Z * recall_error
    )


def summary_figures(records: Sequence[Record], labels: Sequence[str]) -> dict[str, Any]:
    """The keys of a summary that follow from its records."""
    gold, predicted = Counter(record.gold for record in records), Counter(record.target for record in records)
    pairs = [(record.gold, record.target) for record in records if record.gold is not None]
    return {
        "n": len(records),
        "failures": sum(record.scores is None for record in records),
        "accuracy": sum(own == target for own, target in pairs) / len(pairs) if pairs else None,
        "macro_f1": macro_f1(*zip(*pairs, strict=True)) if pairs else None,
        "results": {strategy: figures(records, strategy) for strategy in records[0].strategies},
        "label_balance": {label: {"gold": gold[label], "predicted": predicted[label]} for label in labels},
    }
