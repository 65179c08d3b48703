"""Which explainer to trust: the cheapest one that can't be told from the best."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from cfbench.results.boards import Board, Ranking, deciding_ranking
from cfbench.results.comparisons import Comparison, compare
from cfbench.results.metrics import beats_chance
from cfbench.results.rows import Finding, with_interval
from cfbench.results.schema import BASELINE, in_id_order
from cfbench.results.statistics import estimate

TELLING_DIFFERENCE = 5.0  # points of mask %, for sizing a sample that shows no gain at all
UNCOUNTED_SECONDS = 0.002  # an example: a method that takes more and asks for no tokens calls the model itself
FEWEST_IN_A_GROUP = 5  # for an interval


@dataclass(frozen=True)
class Answer:
    method: str | None  # None where there is not enough evidence
    best: str | None  # the one with the lowest mask %
    tied: list[str]  # those that beat the baseline and can't be told from the best, cheapest first
    examples_needed: int | None  # to beat the baseline, or else to tell `method` from `best`
    strategy: str
    headline: str
    reasons: str
    cautions: list[str]

    def __str__(self) -> str:
        return " ".join([self.headline, self.reasons, *self.cautions])


def answer(board: Board) -> Answer:
    ranking, n = deciding_ranking(board), board.summaries[0].n
    gains = {entry.method: entry.against_baseline for entry in ranking.entries if entry.against_baseline}
    best = next(iter(gains), None)

    def said(method: str | None, tied: list[str], needed: int | None, reasons: str) -> Answer:
        headline = f"Use {method}." if method else "Not enough evidence."
        return Answer(method, best, tied, needed, ranking.title, headline, reasons, list(_cautions(ranking, method)))

    if best is None:
        return said(None, [], None, f"An answer takes {BASELINE} and at least one other method in the same run.")
    rivals = {one.other: one for one in compare(ranking.levels, [(best, other) for other in gains if other != best])}
    tied = [
        method
        for method, gain in gains.items()
        if gain.is_better and not (method in rivals and rivals[method].is_better)
    ]
    if not tied:
        gain = gains[best].gain.mean
        needed = gains[best].examples_for(size := gain if gain >= 1 else TELLING_DIFFERENCE)
        needed = needed and max(needed, n + 1) if gain >= 1 else needed
        return said(None, [], needed, _too_few(ranking, gains[best], n, size, needed))
    costs = _costs(ranking)
    method, *others = tied = sorted(tied, key=costs.__getitem__)
    reasons = (
        f"Under {ranking.title}, it flips a prediction with {_percent(ranking, method)} of the units, where {BASELINE} "
        f"takes {_percent(ranking, BASELINE)}."
    )
    if method == best:
        rest = f" It can't be told from {', '.join(others)}, and none of those is cheaper." if others else ""
        return said(method, tied, None, f"{reasons} That is the lowest score of all.{rest}")
    loss, needed = rivals[method].gain, rivals[method].examples_for(rivals[method].gain.mean)
    reasons += (
        f" It is the cheapest method that {n} examples can't tell from the best, {best} ({_percent(ranking, best)}), "
        f"which may lead by up to {loss.interval[1]:.1f} points."
    )
    needed = needed and max(needed, n + 1)
    return said(
        method,
        tied,
        needed,
        reasons + f" About {needed:,} examples would show the lead seen here." if needed else reasons,
    )


def _too_few(ranking: Ranking, best: Comparison, n: int, size: float, needed: int | None) -> str:
    found = (
        f"On {n} examples under {ranking.title}, no method beats {BASELINE} significantly. The best is {best.method}, "
        f"with a gain of {best.gain.mean:.1f} points."
    )
    if needed is None:
        return f"{found} These examples show no difference to size a sample by: try 100 or more, or another strategy."
    if needed <= n:
        return f"{found} {needed:,} examples would have shown a gain of {size:.1f}, so try other methods or editors."
    return f"{found} About {needed:,} examples would show a gain of {size:.1f}: try --limit {needed}, if you have them."


def _percent(ranking: Ranking, method: str) -> str:
    return f"{ranking.levels[method].mean():.1f}%"


def _costs(ranking: Ranking) -> dict[str, float]:
    """In tokens, which are the same on any machine."""
    costs = {method: result.summary.cost for method, result in ranking.results.items()}
    rate = median(
        [cost.tokens / cost.seconds for cost in costs.values() if cost and cost.tokens and cost.seconds] or [1]
    )
    least = UNCOUNTED_SECONDS * len(next(iter(ranking.levels.values())))
    return {
        method: math.inf if cost is None else cost.tokens or rate * cost.seconds * (cost.seconds > least)
        for method, cost in costs.items()
    }


def _cautions(ranking: Ranking, method: str | None) -> Iterator[str]:
    first = next(iter(ranking.results.values()))
    pairs = [(record.gold, record.target) for record in first.records if record.gold is not None]
    if pairs and not beats_chance(pairs):
        yield f"The model's accuracy of {first.summary.accuracy:.0%} can't be told from chance, so it may be guessing."
    if not ranking.is_editor:
        yield (
            f"No editor ran: {ranking.title} gives the model text that it never saw, which can mislead. "
            "Add --strategy prompted."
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
            free = [one.method for one in ranking.entries if one.against_baseline and one.against_baseline.is_better]
            free = [name for name in free if not ranking.results[name].summary.about.notice]
            instead = f" The best without such a limit is {free[0]} ({_percent(ranking, free[0])})." if free else ""
            yield f"{method}: {summary.about.notice}{instead}"
    if (summary := first.summary).truncated:
        yield f"{summary.truncated} of {summary.n} texts were cut to {summary.setup.predictor['truncated_to']} tokens."


def breakdown(board: Board) -> Iterator[Finding]:
    """Every method's score in each group of examples. The groups are small, so nothing is tested."""
    ranking = deciding_ranking(board)
    records = in_id_order(next(iter(ranking.results.values())).records)
    lengths = np.array([len(record.units) for record in records])
    thirds = np.searchsorted(np.unique(np.quantile(lengths, [1 / 3, 2 / 3], method="lower")), lengths)
    outcomes = np.array([None if one.gold is None else one.gold == one.target for one in records])
    groups = [
        ("class", label, np.array([one.target == label for one in records]))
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
