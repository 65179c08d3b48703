"""The metrics. Each is a pure function of records."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from math import fsum, sqrt
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from cfbench.core.selection import LEVELS
from cfbench.results.schema import (
    ALONE,
    TOWARD_FOIL,
    TOWARD_TARGET,
    Classic,
    Figures,
    Fitness,
    OutOfDistribution,
    Record,
    Step,
    first_flip_levels,
)
from cfbench.results.statistics import estimate, share, sign_flip_p

THRESHOLD_PERCENTILE = 99
# Nats a token. Guessing evenly among 22,000 tokens costs as much; a working language model pays 3 to 7.
DESTROYED_NLL = 10
ONE_SIDED_Z = 1.645  # 95%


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


def out_of_distribution(records: Sequence[Record], strategy: str) -> OutOfDistribution | None:
    """Over all five levels, since a search that stops at its first flip would leave out the boldest edits."""
    if not all(has_all_levels(record, strategy) for record in records):
        return None
    return _above_threshold(records, [step for record in records for step in record.strategies[strategy].steps])


def fitness(records: Sequence[Record], strategy: str) -> Fitness | None:
    checks = [own for record in records if TOWARD_FOIL in (own := record.strategies[strategy].controls)]
    if not checks:
        return None
    foil, target = (
        np.array([bool(own[way].flipped_at) for own in checks], int) for way in (TOWARD_FOIL, TOWARD_TARGET)
    )
    return Fitness(
        examples=len(checks),
        toward_foil=100 * foil.mean(),
        toward_target=100 * target.mean(),
        p_value=sign_flip_p(foil - target),
        out_of_distribution=_above_threshold(records, [step for own in checks for step in own[TOWARD_FOIL].steps]),
    )


def _above_threshold(records: Sequence[Record], steps: Sequence[Step]) -> OutOfDistribution | None:
    originals = [record.nll for record in records if record.nll is not None]
    edited = [step.nll for step in steps if step.nll is not None]
    if not (originals and edited):
        return None
    median, threshold = np.percentile(originals, [50, THRESHOLD_PERCENTILE])
    return OutOfDistribution(
        percent=100 * sum(nll > threshold for nll in edited) / len(edited),
        edits=len(edited),
        threshold=threshold,
        median_nll=median,
        meaningful=bool(median <= DESTROYED_NLL),
    )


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
        fitness=fitness(records, strategy),
        out_of_distribution=out_of_distribution(records, strategy),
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
