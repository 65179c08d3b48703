"""Direct comparisons of two methods on the leaderboard. They rest on the same tests as the rank bands.

Two methods' bands can overlap although one is significantly better, since a band also depends on all other methods.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from cfbench.core.console import printable
from cfbench.leaderboard.contents import Group, short_name
from cfbench.reports.cells import band
from cfbench.reports.sections import verdict
from cfbench.results.boards import Board, deciding_ranking
from cfbench.results.comparisons import wins_of
from cfbench.results.overall import Standing
from cfbench.results.schema import BASELINE

MOST_NAMED = 9  # methods in one sentence
MOST_COMPARED = 60  # methods on the page, whose data grows with the square of their number


def leader(standings: Sequence[Standing]) -> Standing | None:
    """Return the first ranked method that asks the model."""
    return next((one for one in standings if one.band and not one.is_blind and one.method != BASELINE), None)


def finding(group: Group) -> str:
    """Say who leads, whom it beats, and whom it cannot be told from."""
    if not (first := leader(group.standings)):
        return ""
    rivals = [one for one in group.standings if one is not first and one.entries.keys() & first.entries.keys()]
    beaten, better = (
        [one for one in rivals if one.method in first.beats],
        [one for one in rivals if first.method in one.beats],
    )
    tied = [one for one in rivals if one.method not in first.beats and first.method not in one.beats]
    verbs = {"is significantly better than": beaten, "cannot be told from": tied, "is significantly worse than": better}
    sentences = [f"It {verb} {_listed(others)}." for verb, others in verbs.items() if others]
    place = "leads" if first is group.standings[0] else "leads the methods that ask the model"
    return " ".join([f"{first.method} {place}.", *sentences])


def _listed(standings: Sequence[Standing]) -> str:
    names = [f"the blind baseline {one.method}" if one.is_blind else one.method for one in standings]
    if len(names) > MOST_NAMED:
        names[MOST_NAMED - 1 :] = [f"{len(names) - MOST_NAMED + 1} others"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def page_data(group: Group) -> dict[str, Any]:
    """Return what the page needs to compare any two methods. Methods are given by their positions in `methods`."""
    shown = [
        one
        for place, one in enumerate(group.standings)
        if place < MOST_COMPARED or one.is_blind or one.method == BASELINE
    ]
    names = [one.method for one in shown]
    return {
        "methods": list(map(printable, names)),
        "beats": [[i for i, name in enumerate(names) if name in one.beats] for one in shown],
        "runs": [_run_data(board, names) for board in group.counted],
    }


def _run_data(board: Board, names: Sequence[str]) -> dict[str, Any]:
    """Each pair has the number of shared examples, both scores on them, and 1 or -1 if the first wins or loses."""
    ranking, pairs = deciding_ranking(board), {}
    wins, score = wins_of(ranking.losses, ranking.planned_sizes), ranking.score
    for (i, first), (j, second) in combinations([one for one in enumerate(names) if one[1] in ranking.losses], 2):
        if (shared := ~np.isnan(ranking.losses[first] + ranking.losses[second])).any():
            means = [format(score.sign * ranking.losses[one][shared].mean(), score.form) for one in (first, second)]
            pairs[f"{i} {j}"] = [int(shared.sum()), *means, (second in wins[first]) - (first in wins[second])]
    title = printable(f"{board.task}, {short_name(board.predictor)}")
    return {"title": title, "score": score.heading, "pairs": pairs}


def standing_of(method: str, group: Group) -> Iterator[str]:
    """Yield sentences on a method's rank, and on how it compares with the best other method."""
    own = next(one for one in group.standings if one.method == method)
    if not (rival := leader([one for one in group.standings if one is not own])):
        return
    runs = f"on {len(own.entries)} of its {len(group.counted)} runs"
    if own.band:
        yield f"{method} has rank {band(*own.band).text} of {group.ranked_count} on the board, {runs}."
    elif 0 < len(own.entries) < group.min_runs:
        yield f"{method} is on the board {runs}. An overall rank needs at least {group.min_runs}."
    relation = "cannot be told from"
    if rival.method in own.beats or method in rival.beats:
        relation = f"is significantly {'better' if rival.method in own.beats else 'worse'} than"
    role = "the leader so far" if own is leader(group.standings) else "the leader"
    if shared := [board for board in group.counted if board.id in own.entries.keys() & rival.entries.keys()]:
        yield f"Over the runs that both have, and corrected for all pairs, it {relation} {role}, {rival.method}."
    for board in shared:
        yield f"On {board.title} alone, {verdict(deciding_ranking(board), method, rival.method)}"
