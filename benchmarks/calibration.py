"""Simulate how often intervals cover the truth, and how often equal methods are called different. Needs no model."""

from collections import Counter
from collections.abc import Sequence

import click
import numpy as np
from scipy.special import ndtr

from cfbench.core.selection import LEVELS
from cfbench.results.comparisons import against, between
from cfbench.results.statistics import estimate, share

# How often a method first flips at each level.
STRONG, MIDDLING, WEAK = [0.6, 0.2, 0.1, 0.05, 0.05], [0.3, 0.2, 0.15, 0.1, 0.25], [0.1, 0.1, 0.1, 0.1, 0.6]


def simulated(rng: np.random.Generator, n: int, *methods: Sequence[float]) -> list[np.ndarray]:
    """Draw each method's first-flip levels, correlated like real ones: an example is hard or easy for all methods."""
    hardness = ndtr((rng.normal(size=n) + rng.normal(size=(len(methods), n))) / np.sqrt(2))
    return [np.array(LEVELS)[np.searchsorted(np.cumsum(p)[:-1], row)] for p, row in zip(methods, hardness, strict=True)]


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
        called["from another"] += any(pair.significant for pair in between(equal))
        called["from the baseline"] += any(pair.significant for pair in against(equal, "0").values())
    return {name: 100 * count / runs for name, count in called.items()}


@click.command()
@click.option("--runs", default=6000, show_default=True)
def main(runs: int) -> None:
    for n in (30, 50, 100, 200):
        click.echo(f"{n} examples, percent covered: {_listed(coverage(n, runs))}")
    for methods in (2, 7):
        click.echo(f"{methods} equal methods, percent called different: {_listed(false_findings(methods, runs))}")


def _listed(percents: dict[str, float]) -> str:
    return ", ".join(f"{name} {percent:.1f}" for name, percent in percents.items())


if __name__ == "__main__":
    main()
