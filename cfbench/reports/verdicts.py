"""The paired test of two methods, in a sentence."""

from collections.abc import Iterator, Sequence

import numpy as np

from cfbench.results.boards import Board, Ranking
from cfbench.results.comparisons import compare


def verdicts(boards: Sequence[Board], method: str, other: str) -> Iterator[str]:
    """Yield a sentence for each ranking that has both methods. The tests are not corrected for each other."""
    for board in boards:
        for ranking in board.rankings:
            if {method, other} <= ranking.results.keys():
                yield f"On {board.title} (set-up {board.id}) under {ranking.title}, {_verdict(ranking, method, other)}"


def _verdict(ranking: Ranking, method: str, other: str) -> str:
    (test,) = compare(ranking.losses, [(method, other)], ranking.planned_sizes)
    score, n, (gain, (low, high)) = ranking.score, len(test.differences), test.gain
    shared = ~np.isnan(ranking.losses[method] + ranking.losses[other])
    own, theirs = (
        format(score.sign * ranking.losses[name][shared].mean(), f"z{score.form}") for name in (method, other)
    )
    if test.significant:
        outcome = f"{method} is {'better' if test.is_better else 'worse'} than {other}"
    else:
        outcome = f"{method} is not significantly different from {other}"
    examples = f"the {n:,} examples that both have" if n < len(shared) else f"{n:,} examples"
    p_value = "p < 0.001" if test.p_value < 0.001 else f"p = {test.p_value:.3f}"
    interval = f"95% interval {low:z{score.form}} to {high:z{score.form}}"
    sentence = (
        f"{outcome}: its {score.heading} is {own} against {theirs} on {examples}, a gain of "
        f"{score.amount(gain, f'+z{score.form}')} ({interval}, {p_value})."
    )
    if not test.significant and (needed := test.examples_for(gain)):
        sentence += f" About {max(needed, n + 1):,} examples would show whether that difference is real."
    return sentence
