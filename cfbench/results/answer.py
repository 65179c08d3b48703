"""The recommendation of an explainer: the cheapest method that is not significantly worse than the best."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from cfbench.results.boards import Board, Ranking, deciding_ranking
from cfbench.results.comparisons import Comparison, compare
from cfbench.results.metrics import beats_chance
from cfbench.results.schema import BASELINE, Finding, in_id_order, with_interval
from cfbench.results.statistics import estimate

ASSUMED_GAIN = 5.0  # points of mask %; used to suggest a sample size when the sample shows almost no gain
UNCOUNTED_SECONDS = 0.002  # per example; a slower method that used no tokens must be calling a model directly
FEWEST_IN_A_GROUP = 5  # a smaller group of examples gets no interval


@dataclass(frozen=True)
class Answer:
    """Which method to use, with the reasons and cautions as sentences."""

    method: str | None  # None if there is not enough evidence
    best: str | None  # the method with the lowest mask %
    tied: list[str]  # the methods that beat the baseline and are not significantly worse than the best, cheapest first
    examples_needed: int | None  # to beat the baseline or, if a method already does, to separate `method` from `best`
    strategy: str
    headline: str
    reasons: str
    cautions: list[str]

    def __str__(self) -> str:
        return " ".join([self.headline, self.reasons, *self.cautions])


def answer(board: Board) -> Answer:
    """Recommend a method from the board's deciding ranking, or explain why the evidence is not enough."""
    ranking, n = deciding_ranking(board), board.summaries[0].n
    gains = {entry.method: entry.against_baseline for entry in ranking.entries if entry.against_baseline}
    best = next(iter(gains), None)

    def conclude(method: str | None, tied: list[str], needed: int | None, reasons: str) -> Answer:
        headline = f"Use {method}." if method else "Not enough evidence."
        return Answer(method, best, tied, needed, ranking.title, headline, reasons, list(_cautions(ranking, method)))

    if best is None:
        return conclude(
            None, [], None, f"A recommendation needs {BASELINE} and at least one other method in the same run."
        )
    rivals = {pair.other: pair for pair in compare(ranking.levels, [(best, other) for other in gains if other != best])}
    tied = [
        method
        for method, gain in gains.items()
        if gain.is_better and not (method in rivals and rivals[method].is_better)
    ]
    if not tied:
        gain = gains[best].gain.mean
        needed = gains[best].examples_for(size := gain if gain >= 1 else ASSUMED_GAIN)
        needed = needed and max(needed, n + 1) if gain >= 1 else needed
        return conclude(None, [], needed, _too_few(ranking, gains[best], n, size, needed))
    costs = _costs(ranking)
    method, *others = tied = sorted(tied, key=costs.__getitem__)
    reasons = (
        f"Under {ranking.title}, replacing {_percent(ranking, method)} of the units flips a prediction on average, "
        f"where {BASELINE} needs {_percent(ranking, BASELINE)}."
    )
    if method == best:
        rest = (
            f" Its lead over {', '.join(others)} is not significant, but no such method is cheaper." if others else ""
        )
        return conclude(method, tied, None, f"{reasons} That is the lowest score of all.{rest}")
    loss, needed = rivals[method].gain, rivals[method].examples_for(rivals[method].gain.mean)
    reasons += (
        f" It is the cheapest method that, on {n} examples, is not significantly worse than the best, {best} "
        f"({_percent(ranking, best)}), which may lead by up to {loss.interval[1]:.1f} points."
    )
    needed = needed and max(needed, n + 1)
    return conclude(
        method,
        tied,
        needed,
        reasons + f" About {needed:,} examples would show whether that lead is real." if needed else reasons,
    )


def _too_few(ranking: Ranking, best: Comparison, n: int, size: float, needed: int | None) -> str:
    """Explain that no method beats the baseline, and how many examples might change that."""
    outcome = (
        f"On {n} examples under {ranking.title}, no method beats {BASELINE} significantly. The best is {best.method}, "
        f"with a gain of {best.gain.mean:.1f} points."
    )
    if needed is None:
        return f"{outcome} No example shows a difference. Try 100 or more examples, or another strategy."
    if needed <= n:
        return f"{outcome} {needed:,} examples would have shown a gain of {size:.1f}, so try other methods or editors."
    return (
        f"{outcome} About {needed:,} examples would show a gain of {size:.1f}: try --limit {needed}, if you have them."
    )


def _percent(ranking: Ranking, method: str) -> str:
    return f"{ranking.levels[method].mean():.1f}%"


def _costs(ranking: Ranking) -> dict[str, float]:
    """Return each method's cost in tokens, which, unlike seconds, are the same on any machine.

    A method that takes time but reports no tokens is charged for its seconds at the other methods' median rate.
    """
    costs = {method: result.summary.cost for method, result in ranking.results.items()}
    rate = median(
        [cost.tokens / cost.seconds for cost in costs.values() if cost and cost.tokens and cost.seconds] or [1]
    )
    negligible_seconds = UNCOUNTED_SECONDS * len(next(iter(ranking.levels.values())))
    tokens: dict[str, float] = {}
    for method, cost in costs.items():
        if cost is None:
            tokens[method] = math.inf
        elif not cost.tokens and cost.seconds > negligible_seconds:
            tokens[method] = rate * cost.seconds
        else:
            tokens[method] = cost.tokens
    return tokens


def _cautions(ranking: Ranking, method: str | None) -> Iterator[str]:
    """Yield a sentence for each reason to doubt the recommendation."""
    first = next(iter(ranking.results.values()))
    pairs = [(record.gold, record.target) for record in first.records if record.gold is not None]
    if pairs and not beats_chance(pairs):
        yield f"The model's accuracy of {first.summary.accuracy:.0%} can't be told from chance, so it may be guessing."
    if not ranking.is_editor:
        yield (
            f"No editor ran: {ranking.title} gives the model text unlike any that it was trained on, which can "
            "mislead. Add --strategy prompted."
        )
    elif (fitness := ranking.fitness) is None:
        yield "The editor's fitness was not checked. Run again without --no-fitness."
    elif not fitness.steers:
        yield (
            f"The editor is not shown to steer: on {fitness.examples} texts {fitness.toward_foil:.0f}% of its edits "
            f"flip the prediction, against {fitness.toward_target:.0f}% under a placebo. Try more examples, better "
            "cues (--cue LABEL=WORDS), an editor trained on your rows (--strategy cmlm), or for other languages than "
            "English --strategy prompted:model=FacebookAI/xlm-roberta-base."
        )
    if ranking.uninformative:
        yield f"Not even the oracle beats {BASELINE} here, so this set-up can't rank methods."
    if method and (entry := ranking.entry(method)):
        summary = ranking.results[method].summary
        if entry.is_own_perturbation:
            yield f"{method} itself uses the perturbation that scores it, which favours it."
        if summary.failures:
            yield f"{method} failed on {summary.failures} of {summary.n} examples."
        if summary.about.notice:
            unrestricted = [
                other.method for other in ranking.entries if other.against_baseline and other.against_baseline.is_better
            ]
            unrestricted = [name for name in unrestricted if not ranking.results[name].summary.about.notice]
            instead = (
                f" The best without such a limit is {unrestricted[0]} ({_percent(ranking, unrestricted[0])})."
                if unrestricted
                else ""
            )
            yield f"{method}: {summary.about.notice}{instead}"
    if (summary := first.summary).truncated:
        yield f"{summary.truncated} of {summary.n} texts were cut to {summary.setup.predictor['truncated_to']} tokens."


def breakdown(board: Board) -> Iterator[Finding]:
    """Yield every method's score in each group of examples: by predicted class, by length and by correctness.

    The groups are small, so no significance test is run.
    """
    ranking = deciding_ranking(board)
    records = in_id_order(next(iter(ranking.results.values())).records)
    lengths = np.array([len(record.units) for record in records])
    thirds = np.searchsorted(np.unique(np.quantile(lengths, [1 / 3, 2 / 3], method="lower")), lengths)
    outcomes = np.array([None if record.gold is None else record.gold == record.target for record in records])
    groups = [
        ("class", label, np.array([record.target == label for record in records]))
        for label in board.summaries[0].setup.labels
    ]
    groups += [("length", _range(lengths[thirds == third]), thirds == third) for third in np.unique(thirds)]
    groups += [("prediction", name, outcomes == is_right) for name, is_right in (("right", True), ("wrong", False))]
    for by, group, members in groups:
        for entry in ranking.entries if members.any() else ():
            levels = ranking.levels[entry.method][members]
            has_gain = entry.against_baseline and members.sum() >= FEWEST_IN_A_GROUP
            gain = estimate(ranking.levels[BASELINE][members] - levels) if has_gain else None
            row = {"by": by, "group": group, "examples": int(members.sum()), "method": entry.method}
            yield row | {"mask_percent": float(levels.mean())} | with_interval("gain", gain)


def _range(lengths: np.ndarray) -> str:
    return f"{lengths.min()}–{lengths.max()} units" if lengths.min() < lengths.max() else f"{lengths[0]} units"
