"""Growing a sample in planned rounds, and stopping each method once its rank is clear."""

from collections.abc import Sequence

import numpy as np

from cfbench.results.comparisons import Losses, significant_wins

MOST_ROUNDS = 5
SMALLEST_ROUND = 25  # with fewer examples, a method can seldom be told from all the others


def planned_sizes(limit: int) -> list[int]:
    """Return the sample size after each round. Each round doubles the sample, and the last one reaches `limit`."""
    halved = (-(-limit // 2**times) for times in range(MOST_ROUNDS - 1, 0, -1))
    return [*(size for size in halved if size >= SMALLEST_ROUND), limit]


def unsettled(losses: Losses, planned_sizes: Sequence[int]) -> list[str]:
    """Return the methods that need the next round: those not yet significantly different from every other method.

    So a method stops only when no rival needs more of its examples. Later rounds do not undo its comparisons, because
    each is always judged on the values that were there in the round in which it stopped.
    """
    wins = significant_wins(losses, planned_sizes)
    decided = dict(zip(sorted(losses), (wins | wins.T).sum(1).tolist(), strict=True))
    return [
        method
        for method, values in losses.items()
        if decided[method] < len(losses) - 1 and np.count_nonzero(~np.isnan(values)) < max(planned_sizes, default=0)
    ]
