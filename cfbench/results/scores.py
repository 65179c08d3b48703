"""The figures that follow from records: the scores that rank methods, and the predictor's own quality.

Methods are ranked by mask %, the mean first-flip level, or by drop, the mean fall of the margin.
"""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import fsum, sqrt
from operator import attrgetter
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
import regex

from cfbench.core.selection import DEFAULT_LEVELS, Levels
from cfbench.core.text import UNSPACED
from cfbench.results.cells import Cell, ranged
from cfbench.results.measure import measures
from cfbench.results.schema import (
    Figures,
    Finding,
    RankingMetric,
    Record,
    Setup,
    Summary,
    by_example,
    counted_levels,
    margin_drops,
)
from cfbench.results.statistics import ALPHA, continuous_estimate, estimate, share

SIMILARITY_DROP = "similarity_drop"


def summary_figures(records: Sequence[Record], setup: Setup) -> dict[str, Any]:
    """Return the fields of a summary that are computed from its records."""
    gold, predicted = Counter(record.gold for record in records), Counter(record.target for record in records)
    return {
        "n": len(examples := by_example(records)),
        "failures": sum(any(record.scores is None for record in own) for own in examples),
        **quality(records)._asdict(),
        "results": {strategy: figures(records, strategy, setup.selection) for strategy in records[0].strategies},
        **{key: value for measure in measures() for key, value in measure.summary(records, setup).items()},
        "label_balance": {label: {"gold": gold[label], "predicted": predicted[label]} for label in setup.labels},
    }


def figures(records: Sequence[Record], strategy: str, levels: Levels = DEFAULT_LEVELS) -> Figures:
    """Return all of a method's figures under one strategy."""
    steps = [step for record in records for step in record.strategies[strategy].steps]
    unchanged = [step.unchanged for step in steps if step.unchanged is not None]
    return Figures(
        **ranking_scores(records, strategy, levels),
        changed_other_text=100 * sum(not step.kept_unselected for step in steps) / max(1, len(steps)),
        changed_nothing=100 * fmean(unchanged) if unchanged else None,
        steps=len(steps),
        unscored_steps=sum(step.margin is None for step in steps),
        **{key: value for measure in measures() for key, value in measure.figures(records, strategy, levels).items()},
    )


def ranking_scores(records: Sequence[Record], strategy: str, levels: Levels) -> dict[str, Any]:
    """Return the fields of `Figures` that rank methods."""
    flips = [record.strategies[strategy].flipped_at for record in records if record.can_flip]
    drops, absent = margin_drops(records, strategy, levels), (None, None)
    estimates = {
        "mask_percent": estimate(counted_levels(flips, levels)) if flips else absent,
        "drop": absent if np.isnan(drops).any() else continuous_estimate(drops),
        "flip_rate": share(sum(flip is not None for flip in flips), len(flips)) if flips else absent,
    }
    scores = {name + end: value for name, own in estimates.items() for end, value in zip(("", "_ci"), own, strict=True)}
    return scores | {"flip_curve": flip_curve(flips, levels) if flips else {}}


def flip_curve(flips: Sequence[int | None], levels: Levels = DEFAULT_LEVELS) -> dict[int, float]:
    """Return the percent of examples that have flipped by each level."""
    flipped = sorted(filter(None, flips))
    return {level: 100 * bisect_right(flipped, level) / len(flips) for level in levels.values}


class Score(NamedTuple):
    """A ranking metric with its unit. Under --top-k, `mask_percent` counts units and is no percent."""

    metric: RankingMetric
    top_k: bool
    by_similarity: bool = False  # it is the drop of an answer's log-similarity

    @classmethod
    def of(cls, row: Finding) -> Self:
        by_similarity = row["ranked_by"] == SIMILARITY_DROP
        return cls("drop" if by_similarity else row["ranked_by"], row["top_k"], by_similarity)

    @property
    def columns(self) -> Finding:
        """The columns that say what a report row's ranks and gains are measured in."""
        return {"ranked_by": SIMILARITY_DROP if self.by_similarity else self.metric, "top_k": self.top_k}

    @property
    def by_flips(self) -> "Score":
        """The mean first-flip level at the same levels."""
        return Score("mask_percent", self.top_k)

    @property
    def is_drop(self) -> bool:
        return self.metric == "drop"

    @property
    def is_percent(self) -> bool:
        return not (self.is_drop or self.top_k)

    @property
    def heading(self) -> str:
        if self.is_drop:
            return "similarity drop" if self.by_similarity else "drop"
        return "mask size" if self.top_k else "mask %"

    @property
    def sign(self) -> int:
        """The factor that turns a score into a loss, of which less is better, and back."""
        return -1 if self.is_drop else 1

    @property
    def form(self) -> str:
        return ".1f" if self.is_percent else ".2f"

    @property
    def small_difference(self) -> float:
        """The gain for which a report gives sample sizes, unless the user names another."""
        return 2.0 if self.is_percent else 0.2

    def gain(self, row: Finding, name: str = "gain", p_value: str = "p_value") -> Cell:
        """Return a cell with the row's gain and its interval, starred if it is significant."""
        return ranged(row, name, f"+{self.form}", "*" * (row[p_value] is not None and row[p_value] < ALPHA))

    def text(self, value: float) -> str:
        """Write a score for a sentence, such as "17.2%"."""
        return f"{value:.1f}%" if self.is_percent else self.amount(value)

    def amount(self, difference: float, form: str = "") -> str:
        """Write a difference between scores for a sentence, such as "3.1 points"."""
        unit = "" if self.is_drop else " units" if self.top_k else " points"
        return format(difference, form or f"z{self.form}") + unit


def level_name(level: int, top_k: bool) -> str:
    return f"{level}%" if not top_k else "1 unit" if level == 1 else f"{level} units"


def margin_name(setup: Setup) -> str:
    """Return what a record's `margin` is called in sentences."""
    return "log-similarity" if setup.by_similarity else "log-probability" if setup.decision == "answer" else "margin"


# The predictor's own quality: accuracy for labels and choices, exact match and F1 for answers

ONE_SIDED_Z = 1.645  # 95%
TOO_LONG = "longer than the model's window"  # how the reason begins when a predictor leaves out such an example
_PUNCTUATION = regex.compile(r"[\p{P}$+<=>^`|~]")  # SQuAD counts these ASCII symbols too
_UNSPACED_CHARACTER = regex.compile(rf"[{UNSPACED}]\p{{M}}*")
_ARTICLE = re.compile(r"\b(a|an|the)\b")


class Quality(NamedTuple):
    """The summary's fields of these names. Each is from 0 to 1, or None where it does not apply."""

    accuracy: float | None  # among the examples with a gold label; an answer is right if it matches exactly
    macro_f1: float | None
    chance: float | None  # the accuracy of picking one of each example's options at random
    exact_match: float | None
    f1: float | None
    greedy_share: float | None  # of given answers: those that the model would write by itself

    @classmethod
    def of(cls, summary: Summary) -> Self:
        return cls(*(getattr(summary, name) for name in cls._fields))

    def __str__(self) -> str:
        if self.greedy_share is not None:
            return f"{self.greedy_share:.1%} of the given answers are the model's own"
        if self.exact_match is not None:
            return f"exact match {self.exact_match:.1%}, F1 {self.f1:.1%}"
        if self.accuracy is None:
            return "no labels"
        return f"accuracy {self.accuracy:.1%}" + ("" if self.chance is None else f" (chance {self.chance:.1%})")


def quality(records: Sequence[Record]) -> Quality:
    answers = [record.answer for record in records if record.answer]
    pairs = _label_pairs(records)
    return Quality(
        accuracy=_mean(record.is_right for record in records),
        macro_f1=macro_f1(*zip(*pairs, strict=True)) if pairs else None,
        chance=_mean(_chances(records)),
        exact_match=_mean(answer.exact_match for answer in answers),
        f1=_mean(answer.f1 for answer in answers),
        greedy_share=_mean(answer.greedy for answer in answers),
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def describe_window(summary: Summary) -> list[str]:
    """Return a phrase for the examples that the model's window kept out, and one for those that were cut to fit."""
    too_long = sum(count for reason, count in summary.excluded.items() if reason.startswith(TOO_LONG))
    phrases = [(too_long, f"left out as {TOO_LONG}"), (summary.truncated, "cut to fit the model's window")]
    return [f"{count:,} {phrase}" for count, phrase in phrases if count]


# Labels and choices


def _label_pairs(records: Sequence[Record]) -> list[tuple[str, str]]:
    return [(row.gold, row.target) for row in records if row.decision == "label" and row.gold is not None]


def _chances(records: Sequence[Record]) -> list[float]:
    return [1 / record.choice.options for record in records if record.choice and record.choice.gold is not None]


def macro_f1(gold: Sequence[Any], predicted: Sequence[Any]) -> float:
    """Return the mean F1 over the labels that occur in either list. Importing scikit-learn for it takes a second."""
    hits = Counter(label for label, other in zip(gold, predicted, strict=True) if label == other)
    counts = Counter([*gold, *predicted])
    return float(np.mean([2 * hits[label] / counts[label] for label in sorted(counts)]))


def beats_chance(pairs: Sequence[tuple[Hashable, Hashable]]) -> bool:
    """Return whether (gold, predicted) label pairs are significantly better than guessing.

    Either accuracy must beat the most common label's share, or mean recall must beat that of a uniform guess.
    """
    n, gold = len(pairs), Counter(label for label, _ in pairs)
    accuracy, majority = sum(label == target for label, target in pairs) / n, max(gold.values()) / n
    # When one label dominates, a good predictor's accuracy may hardly beat that label's share, but its recall does.
    recall = sum(1 / gold[label] for label, target in pairs if label == target) / len(gold)
    recall_error = sqrt(sum((len(gold) - 1) / count for count in gold.values())) / len(gold) ** 2
    return (
        accuracy > majority + ONE_SIDED_Z * sqrt(majority * (1 - majority) / n)
        or recall > 1 / len(gold) + ONE_SIDED_Z * recall_error
    )


def near_chance(records: Sequence[Record]) -> bool:
    """Return whether the predictions can't be told from guesses. That is never said of answers, or without labels."""
    if chances := _chances(records):
        right = sum(bool(record.is_right) for record in records)
        return right <= fsum(chances) + ONE_SIDED_Z * sqrt(fsum(chance * (1 - chance) for chance in chances))
    return bool(pairs := _label_pairs(records)) and not beats_chance(pairs)


# Answers, by the rules of SQuAD's evaluation (Rajpurkar et al. 2016)


def answer_words(text: str) -> list[str]:
    """Return an answer's words, without case, punctuation and English articles.

    In a script without spaces each character is a word.
    """
    text = _PUNCTUATION.sub("", unicodedata.normalize("NFKC", text).casefold())
    return _UNSPACED_CHARACTER.sub(r" \g<0> ", _ARTICLE.sub(" ", text)).split()


def grade_answer(answer: str, gold: Sequence[str]) -> tuple[bool, float] | tuple[None, None]:
    """Return the exact match and the F1 over words, each against the gold answer that suits it best."""
    if not gold:
        return None, None
    own, others = answer_words(answer), list(map(answer_words, gold))
    return own in others, max(_word_f1(own, other) for other in others)


def _word_f1(own: list[str], other: list[str]) -> float:
    shared = (Counter(own) & Counter(other)).total()
    return 2 * shared / (len(own) + len(other)) if own or other else 1.0


class CostUnit(NamedTuple):
    name: str
    form: str
    of: Callable[[Summary], float | None]


PASSES, TOKENS = CostUnit("passes", ",.1f", attrgetter("passes")), CostUnit("tokens", ",.0f", attrgetter("mean_tokens"))


def cost_unit(summaries: Iterable[Summary]) -> CostUnit:
    """Return passes, unless a result has a cost but does not say how many tokens make a pass."""
    return TOKENS if any(one.cost and not one.input_tokens for one in summaries) else PASSES
