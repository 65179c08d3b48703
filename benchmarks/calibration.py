"""Simulate how often intervals and rank bands cover the truth, and equal methods are called different."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations, product
from pathlib import Path

import click
import numpy as np
from scipy.special import ndtr, ndtri

from cfbench.core.selection import LEVELS
from cfbench.results.boards import make_boards
from cfbench.results.comparisons import (
    AllPairs,
    Bands,
    Losses,
    best_first,
    compare,
    planned_sizes,
    unsettled,
)
from cfbench.results.files import read_results
from cfbench.results.statistics import continuous_estimate, difference_estimate, estimate, share

# How often a method first flips at each level.
STRONG, MIDDLING, WEAK = [0.6, 0.2, 0.1, 0.05, 0.05], [0.3, 0.2, 0.15, 0.1, 0.25], [0.1, 0.1, 0.1, 0.1, 0.6]
# The true mean losses of twelve methods. The differences between two methods' drops have a deviation of about 1.3.
BOARDS = {
    "all equal": np.zeros(12),
    "tied clusters": np.repeat([0, 0.5, 1, 2], [5, 4, 2, 1]),
    "near ties": 0.02 * np.arange(12),
    "spread out": np.array([0, 0.1, 0.15, 0.3, 0.35, 0.5, 0.7, 0.9, 1.2, 1.6, 2.2, 3]),
}
SIZES = (10, 20, 100, 500)
HOLM_RUNS = 15  # Holm's bands are slow, and their width varies little


def simulated(rng: np.random.Generator, n: int, *methods: Sequence[float]) -> list[np.ndarray]:
    """Draw each method's first-flip levels, correlated like real ones: an example is hard or easy for all methods."""
    hardness = ndtr((rng.normal(size=n) + rng.normal(size=(len(methods), n))) / np.sqrt(2))
    return [np.array(LEVELS)[np.searchsorted(np.cumsum(p)[:-1], row)] for p, row in zip(methods, hardness, strict=True)]


def simulated_drops(rng: np.random.Generator, n: int, means: np.ndarray) -> np.ndarray:
    """Draw negated drops as (method, example). They are skewed, heavy-tailed, and correlated in families of three."""
    methods = np.arange(len(means))
    scale = rng.lognormal(-0.125, 0.5, n)  # how strongly an example's margin responds to any edit; its mean is 1
    family = rng.standard_t(3, (len(means), n))[methods // 3] / np.sqrt(3)
    own = (1 - rng.exponential(size=(len(means), n))) * (0.4 + 0.1 * (methods % 4))[:, None]
    return scale * (means[:, None] - rng.exponential(2, n) + 0.6 * family + own)


def simulated_skews(rng: np.random.Generator, n: int, means: np.ndarray) -> np.ndarray:
    """Draw a hard case: every other method owes its mean to a few large drops, so that differences are very skewed."""
    rare = (rng.random((len(means), n)) < 0.1) * rng.exponential(3, (len(means), n)) - 0.3
    return means[:, None] + rng.normal(0, 0.5, rare.shape) - (np.arange(len(means)) % 2)[:, None] * rare


def simulated_levels(rng: np.random.Generator, n: int, means: np.ndarray) -> np.ndarray:
    """Draw first-flip levels whose true means are in the order of `means`, with the same ties."""
    below = ndtr(ndtri(np.cumsum(STRONG)[:-1]) - 0.8 * means[:, None])
    return np.array(simulated(rng, n, *np.diff(below, prepend=0, append=1)), dtype=float)


def resampled(losses: np.ndarray, rng: np.random.Generator, n: int, means: np.ndarray) -> np.ndarray:
    """Draw examples from real losses (method, example), after shifting the methods to the given true means."""
    return (losses - losses.mean(1, keepdims=True) + means[:, None])[:, rng.integers(losses.shape[1], size=n)]


Draw = Callable[[np.random.Generator, int, np.ndarray], np.ndarray]
KINDS = {"drops": simulated_drops, "levels": simulated_levels, "skewed": simulated_skews}


def coverage(n: int, runs: int) -> dict[str, float]:
    """Return the percent of runs with `n` examples in which each kind of interval contains the true value."""
    rng = np.random.default_rng(n)
    covered: Counter[str] = Counter()
    for _ in range(runs):
        (strong, weak), rate = simulated(rng, n, STRONG, WEAK), rng.uniform(0.2, 1)
        cases = {
            "a strong method's mask %": (estimate(strong), np.dot(STRONG, LEVELS)),
            "a weak method's mask %": (estimate(weak), np.dot(WEAK, LEVELS)),
            "gain": (estimate(weak - strong), np.dot(WEAK, LEVELS) - np.dot(STRONG, LEVELS)),
            "flip %": (share(rng.binomial(n, rate), n), 100 * rate),
        }
        for name, ((_, (low, high)), true) in cases.items():
            covered[name] += int(low <= true <= high)
    return {name: 100 * count / runs for name, count in covered.items()}


def false_findings(methods: int, runs: int, n: int = 100) -> dict[str, float]:
    """Return the percent of runs in which any of these equally good methods is called different."""
    rng = np.random.default_rng(methods)
    called: Counter[str] = Counter()
    for _ in range(runs):
        equal = {str(i): levels for i, levels in enumerate(simulated(rng, n, *[MIDDLING] * methods))}
        called["from another"] += any(pair.significant for pair in AllPairs(equal).pairs)
    return {name: 100 * count / runs for name, count in called.items()}


def drop_coverage(n: int, runs: int) -> dict[str, float]:
    """Return the percent of runs in which intervals of continuous values contain the true value."""
    rng = np.random.default_rng(n)
    covered: Counter[str] = Counter()
    for _ in range(runs):
        first, *_, last = simulated_drops(rng, n, np.array([0, 0, 0, 0.5]))
        cases = (("drop", continuous_estimate, -first, 2), ("gain", difference_estimate, last - first, 0.5))
        for name, used, values, true in cases:
            for suffix, estimator in (("", used), (" by percentiles", estimate)):
                low, high = estimator(values).interval
                covered[name + suffix] += int(low <= true <= high)
    return {name: 100 * count / runs for name, count in covered.items()}


def in_rounds(losses: Losses, planned: Sequence[int]) -> Losses:
    """Return what a run with --until-settled would have stored of these losses."""
    stored, running = {method: np.full(len(own), np.nan) for method, own in losses.items()}, list(losses)
    for size in planned:
        for method in running:
            stored[method][:size] = losses[method][:size]
        if size == planned[-1] or not (running := unsettled(stored, planned)):
            break
    return stored


def band_figures(kind: str, means: np.ndarray, n: int, runs: int, draw: Draw | None = None) -> dict[str, float]:
    """Return how often the bands hold all true ranks at once, their median widths, and what stopping saves.

    A band must hold every rank that its method shares through a tie, so one false finding is a miss.
    """
    rng, planned = np.random.default_rng([n, len(kind), int(100 * means.sum())]), planned_sizes(n)
    truth = {f"{i:02}": (1 + (means < mean).sum(), (means <= mean).sum()) for i, mean in enumerate(means)}
    percents, widths = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for run in range(runs):
        losses = dict(zip(truth, (draw or KINDS[kind])(rng, n, means), strict=True))
        # Levels on a fixed sample get Holm's correction. Shifted below zero, they get max-t tests too.
        bands = {"": AllPairs({method: own - max(LEVELS) for method, own in losses.items()}).bands}
        if len(planned) > 1:
            stored, by_id = in_rounds(losses, planned), rng.permutation(n)
            bands[" with stopping"] = AllPairs({method: own[by_id] for method, own in stored.items()}, planned).bands
            percents["saved"].append(np.isnan(list(stored.values())).mean())
        for suffix, found in bands.items():
            holds = (found[method][0] <= best and worst <= found[method][1] for method, (best, worst) in truth.items())
            percents["covered" + suffix].append(all(holds))
        if run < HOLM_RUNS:
            for suffix, found in (bands | {" by Holm": _holm_bands(losses)}).items():
                widths["width" + suffix] += [worst - best + 1 for best, worst in found.values()]
    figures = {name: 100 * float(np.mean(own)) for name, own in sorted(percents.items())}
    figures |= {name: float(np.median(own)) for name, own in widths.items()}
    return figures | {f"mean {name}": float(np.mean(own)) for name, own in widths.items()}


def _holm_bands(losses: Losses) -> Bands:
    wins = [pair for pair in compare(losses, list(combinations(best_first(losses), 2))) if pair.is_better]
    won, lost = Counter(pair.method for pair in wins), Counter(pair.other for pair in wins)
    return {method: (1 + lost[method], len(losses) - won[method]) for method in losses}


@click.command()
@click.option("--runs", default=6000, show_default=True)
@click.option("--band-runs", default=1000, show_default=True, help="Runs for each board.")
@click.option("--part", "parts", type=click.Choice(["intervals", *KINDS]), multiple=True, help="The default is all.")
@click.option("--results", type=click.Path(exists=True, path_type=Path), help="Resample these results' drops instead.")
def main(runs: int, band_runs: int, parts: tuple[str, ...], results: Path | None) -> None:
    if results:
        for board in make_boards(read_results([results])):
            ranking = next(one for one in board.rankings if one.strategy == "neutral")
            drops = [result.losses("neutral", "drop") for _, result in sorted(ranking.results.items())]
            losses = np.array([own for own in drops if len(own) == max(map(len, drops))])  # without the slow methods
            for n in SIZES:
                figures = band_figures("real", np.zeros(len(losses)), n, band_runs, partial(resampled, losses))
                click.echo(f"{board.title}, {len(losses)} equal methods, {n} examples: {_listed(figures)}")
        return
    if not parts or "intervals" in parts:
        for n in (30, 50, 100, 200):
            click.echo(f"{n} examples, percent covered: {_listed(coverage(n, runs))}")
        for methods in (2, 7):
            click.echo(f"{methods} equal methods, percent called different: {_listed(false_findings(methods, runs))}")
        for n in (20, 100, 500):
            click.echo(f"{n} continuous values, percent covered: {_listed(drop_coverage(n, runs))}")
    for kind in (kind for kind in KINDS if not parts or kind in parts):
        for n, board in product(SIZES, ["all equal"] if kind == "skewed" else BOARDS):
            figures = band_figures(kind, BOARDS[board], n, band_runs)
            click.echo(f"{kind}, {board}, {n} examples: {_listed(figures)}")


def _listed(percents: dict[str, float]) -> str:
    return ", ".join(f"{name} {percent:.1f}" for name, percent in percents.items())


if __name__ == "__main__":
    main()
