"""Measure how well a suite's board tells its methods apart. Run it as `python -m benchmarks.board [SUITE]`."""

from statistics import median

import click
import numpy as np
from scipy.stats import spearmanr

from benchmarks.showing import print_table
from cfbench.leaderboard.contents import Group, make_groups
from cfbench.leaderboard.head_to_head import leader
from cfbench.leaderboard.suites import BOARD, MAIN_SUITE
from cfbench.results.boards import deciding_ranking
from cfbench.results.lazy import read_lazily
from cfbench.results.overall import borda_scores

SPLITS = 100


def split_half_correlations(group: Group) -> list[float]:
    """Return, for each random split of the examples, the rank correlation of the two halves' Borda scores.

    An example that is in several runs is in the same half in all of them.
    """
    rankings = list(map(deciding_ranking, group.counted))
    ids, rng, correlations = sorted({id_ for one in rankings for id_ in one.ids}), np.random.default_rng(0), []
    for _ in range(SPLITS):
        chosen = rng.choice(ids, len(ids) // 2, replace=False)
        masks = [np.isin(ranking.ids, chosen) for ranking in rankings]
        first, second = (
            borda_scores(
                [
                    {method: losses[mask == half] for method, losses in ranking.losses.items()}
                    for ranking, mask in zip(rankings, masks, strict=True)
                ]
            )
            for half in (True, False)
        )
        correlations.append(spearmanr([*first.values()], [second[method] for method in first]).statistic)
    return correlations


@click.command()
@click.argument("suite", default=MAIN_SUITE)
def main(suite: str) -> None:
    (group,) = make_groups(read_lazily([BOARD / suite]))
    widths = {one.method: one.band[1] - one.band[0] + 1 for one in group.standings if one.band}
    correlations = split_half_correlations(group)
    rows = [["Methods, with baselines", str(len(group.standings))]]
    if first := leader(group.standings):
        rows.append([f"Places in the band of {first.method}", str(widths[first.method])])
    rows.append(["Places in the median band", f"{median(widths.values()):g}"])
    for blind in (one for one in group.standings if one.is_blind):
        better = [one.method for one in group.standings if blind.method in one.beats]
        rows.append([f"Methods that beat {blind.method}", f"{len(better)}: {', '.join(better)}"])
    rows.append(["Split-half rank correlation", f"{np.mean(correlations):.2f} (lowest {min(correlations):.2f})"])
    print_table(f"The {suite} suite", ["figure", "value"], rows)


if __name__ == "__main__":
    main()
