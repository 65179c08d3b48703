"""Measure how well a suite's board tells its methods apart, and how often the review flags an entry.

Run it as `python -m benchmarks.board [SUITE]`.
"""

from statistics import median

import click
import numpy as np
from scipy.stats import spearmanr

from benchmarks.showing import print_table
from cfbench.leaderboard.contents import Group, make_groups
from cfbench.leaderboard.reviewing import MOST_EXAMPLES, compared, leads
from cfbench.leaderboard.standings import leader, overall, scaled_losses
from cfbench.leaderboard.suites import BOARD, MAIN_SUITE, load_suite
from cfbench.results.boards import deciding_ranking
from cfbench.results.comparisons import means_over_runs
from cfbench.results.files import read_lazily

SPLITS = 100
REVIEWS = 100  # of each method
INFLATIONS = (0, 0.2, 0.3, 0.5)  # added to a method's lead on the board, in standard deviations


def split_half_correlations(group: Group) -> list[float]:
    """Return, for each random split of the examples, the rank correlation of the two halves' gains.

    An example that is in several runs is in the same half in all of them.
    """
    rankings, runs = list(map(deciding_ranking, group.counted)), scaled_losses(group.boards)
    ranked = [one.method for one in group.standings if one.band]
    ids, rng, correlations = sorted({id_ for one in rankings for id_ in one.ids}), np.random.default_rng(0), []
    for _ in range(SPLITS):
        chosen = rng.choice(ids, len(ids) // 2, replace=False)
        masks = [np.isin(ranking.ids, chosen) for ranking in rankings]
        first, second = (
            means_over_runs(
                [{name: own[mask == half] for name, own in run.items()} for run, mask in zip(runs, masks, strict=True)]
            )
            for half in (True, False)
        )
        correlations.append(spearmanr([(first[method], second[method]) for method in ranked]).statistic)
    return correlations


def leads_over(rival: str, group: Group) -> list[list[np.ndarray]]:
    """Return each other method's leads over the rival, for every run that both have."""
    suite, runs = load_suite(group.name), [deciding_ranking(board).results for board in group.counted]
    found = (
        [leads(suite, run[one.method], run[rival]) for run in runs if {one.method, rival} <= run.keys()]
        for one in group.standings
        if one.method != rival
    )
    return list(filter(None, found))


def flag_rate(methods: list[list[np.ndarray]], inflation: float) -> float:
    """Return the share of simulated reviews that flag a method whose lead on the board is too high by `inflation`.

    Both the board's examples and the new ones are resampled from the stored leads. No new twin is simulated.
    """
    rng, flags = np.random.default_rng(0), []
    for runs in methods:
        for _ in range(REVIEWS):
            on_board = [rng.choice(own, len(own)) + inflation for own in runs]
            best = int(np.argmax([own.mean() for own in on_board]))
            afresh = rng.choice(runs[best], min(len(runs[best]), MOST_EXAMPLES))
            flags.append(compared(on_board[best], afresh, len(runs)).has_fallen)
    return float(np.mean(flags))


@click.command()
@click.argument("suite", default=MAIN_SUITE)
def main(suite: str) -> None:
    (group,) = make_groups(read_lazily([BOARD / suite]))
    widths = {one.method: one.band[1] - one.band[0] + 1 for one in group.standings if one.band}
    correlations = split_half_correlations(group)
    rows = [["Methods, with baselines", f"{len(group.standings)}, of which {group.ranked_count} have an overall rank"]]
    if first := leader(group.standings):
        rows.append([f"Places in the band of {first.method}", str(widths[first.method])])
    rows.append(["Places in the median band", f"{median(widths.values()):g}"])
    all_widths = [one.band[1] - one.band[0] + 1 for one in overall(group.boards) if one.band]
    rows.append(["The same, if every method is ranked", f"{median(all_widths):g}"])
    for blind in (one for one in group.standings if one.is_blind):
        better = [one.method for one in group.standings if blind.method in one.beats]
        rows.append([f"Methods that beat {blind.method}", f"{len(better)}: {', '.join(better)}"])
    rows.append(["Split-half rank correlation", f"{np.mean(correlations):.2f} (lowest {min(correlations):.2f})"])
    if first:
        methods = leads_over(first.method, group)
        for amount in INFLATIONS:
            rows.append([f"Reviews flagged, if the lead is {amount} too high", f"{flag_rate(methods, amount):.1%}"])
    print_table(f"The {suite} suite", ["figure", "value"], rows)


if __name__ == "__main__":
    main()
