"""On a planted task: how well each method finds the planted words, and how well each score knows that."""

from collections.abc import Iterator

import numpy as np

from cfbench.core.selection import rank_units
from cfbench.results.boards import Board, Ranking
from cfbench.results.metrics import METRICS
from cfbench.results.rows import Finding, number, with_interval
from cfbench.results.schema import BASELINE, TRUTH, Record, Result, first_flip_levels, in_id_order
from cfbench.results.statistics import estimate, spearman

FEWEST_METHODS = 3  # for a rank correlation across them


def ground_truth(board: Board) -> Iterator[Finding]:
    found = _by_method(board)
    methods = [summary.method for summary in board.summaries]
    for method in sorted(sorted(methods), key=lambda method: (-found[method][:, 0].mean(), found[method][:, 1].mean())):
        precision, rank = found[method].T
        yield (
            {"method": method}
            | with_interval("precision", estimate(precision))
            | with_interval("mean_rank", estimate(rank))
        )


def validity(board: Board) -> Iterator[Finding]:
    found = {method: own.mean(0) for method, own in _by_method(board).items()}
    precision, rank = ({method: sign * own[i] for method, own in found.items()} for i, sign in enumerate((1, -1)))
    for ranking in board.rankings:
        runs = ranking.results | ranking.truths
        # Elsewhere the real words give the same label, so taking the planted ones out can't flip it.
        records = in_id_order(next(iter(runs.values())).records)
        overruled = np.array([bool(one.planted and one.planted.own_label != one.gold) for one in records])
        for metric in ("mask_percent", "flip_rate", *METRICS):
            merits = {method: _merits(result, ranking.strategy, metric) for method, result in runs.items()}
            if ranked := _means({method: merits[method] for method in ranking.results}):
                yield {
                    "strategy": ranking.title,
                    "metric": metric,
                    "methods": len(ranked),
                    "rho_precision": _correlation(ranked, precision),
                    "rho_mean_rank": _correlation(ranked, rank),
                    # Good methods all find the planted words, and ρ among equals is chance. The copies fill the range.
                    "rho_with_copies": _correlation(_means(merits), precision),
                    "rho_overruled": _correlation(_means({m: merits[m][overruled] for m in ranked}), precision),
                    **_preferences(ranking, merits, overruled),
                }


def _means(merits: dict[str, np.ndarray]) -> dict[str, float]:
    return {method: float(np.nanmean(own)) for method, own in merits.items() if not np.isnan(own).all()}


def _by_method(board: Board) -> dict[str, np.ndarray]:
    """(examples, 2): precision at k, and how far down the ranking the last planted unit stands."""
    runs = {method: one for ranking in board.rankings for method, one in (ranking.results | ranking.truths).items()}
    seed = board.summaries[0].setup.seed
    return {method: np.array([_found(record, seed) for record in one.records]) for method, one in runs.items()}


def _found(record: Record, seed: int) -> tuple[float, int]:
    if record.scores is None or not (record.planted and record.planted.units):
        return 0.0, len(record.units)
    ranking, planted = rank_units(np.array(record.scores), seed, record.id), record.planted.units
    places = [ranking.index(unit) + 1 for unit in planted]
    return sum(place <= len(planted) for place in places) / len(planted), max(places)


def _merits(result: Result, strategy: str, metric: str) -> np.ndarray:
    """For each example, turned so that higher is better. NaN where it has none."""
    records = in_id_order(result.records)
    if metric == "mask_percent":
        return -first_flip_levels(records, strategy).astype(float)
    if metric == "flip_rate":
        return np.array([bool(record.strategies[strategy].flipped_at) for record in records], float)
    if metric not in result.summary.results[strategy].classic:
        return np.full(len(records), np.nan)
    values = np.array([METRICS[metric].of(record, strategy) for record in records], float)
    return values if METRICS[metric].higher_is_better else -values


def _correlation(scores: dict[str, float], truths: dict[str, float]) -> float | None:
    if len(scores) < FEWEST_METHODS:
        return None
    # Rounded, or the order of a sum would decide between equal means.
    return number(spearman(*np.round([[score, truths[method]] for method, score in scores.items()], 12).T))


def _preferences(ranking: Ranking, merits: dict[str, np.ndarray], overruled: np.ndarray) -> Finding:
    """The percent of examples in which the true ranking scores better than each copy, ties counting half."""
    if TRUTH not in ranking.truths:
        return {}
    copies = [method for method in (*ranking.truths, BASELINE) if method in merits and method != TRUTH]
    wins = {method.removeprefix(f"{TRUTH}:"): 50 + 50 * np.sign(merits[TRUTH] - merits[method]) for method in copies}
    if BASELINE in wins:
        wins[f"{BASELINE}_overruled"] = wins[BASELINE][overruled]
    defined = {name.replace("=", "_"): own[~np.isnan(own)] for name, own in wins.items()}
    return {f"over_{name}": float(own.mean()) if len(own) else None for name, own in defined.items()}
