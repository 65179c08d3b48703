"""Which runs can't be set against each other, and why."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from cfbench.core.errors import UserError
from cfbench.results.boards import Board, Ranking
from cfbench.results.schema import BASELINE, Summary

LONGEST_VALUE = 60  # characters. Of a prompt or a recipe, only its name is given


class Unpaired(NamedTuple):
    task: str
    methods: str
    others: str
    difference: str

    def __str__(self) -> str:
        return f"On {self.task}, {self.methods} can't be paired with {self.others}: {self.difference}."


def unpaired(boards: Sequence[Board]) -> list[Unpaired]:
    """Rankings that seem meant for each other: each has a method that the other lacks, or one lacks the baseline."""
    columns = [(board, ranking) for board in boards for ranking in board.rankings]
    found = []
    for (board, one), (other_board, other) in combinations(columns, 2):
        ours, theirs = one.results.keys(), other.results.keys()
        is_alike = board.task == other_board.task and _kind(one) == _kind(other)
        if is_alike and ((ours - theirs and theirs - ours) or (BASELINE in ours) != (BASELINE in theirs)):
            differences = [*setup_differences(board.summaries[0], other_board.summaries[0])]
            if one.is_editor and (changed := changed_keys(one.identity, other.identity)):
                differences.append(f"their {_kind(one)} editors differ in {changed}")
            if differences:
                found.append(Unpaired(board.task, ", ".join(ours), ", ".join(theirs), "; ".join(differences)))
    return [*dict.fromkeys(found), *_without_agreement_difference(boards)]


def _without_agreement_difference(boards: Sequence[Board]) -> Iterator[Unpaired]:
    with_matrices = [board for board in boards if len(board.rankings) > 1 and len(board.summaries) > 1]
    for one, other in combinations(with_matrices, 2):
        first, second = one.summaries[0], other.summaries[0]
        is_alike = one.task == other.task and first.setup.seed == second.setup.seed
        if is_alike and first.setup.model != second.setup.model and first.setup.examples != second.setup.examples:
            difference = next(setup_differences(first, second))
            yield Unpaired(one.task, f"the rank agreement of {one.predictor}", f"that of {other.predictor}", difference)


def require_pairs(boards: Sequence[Board]) -> None:
    """Refuse where runs were brought together and not one comparison can be made."""
    if all(len(ranking.results) < 2 for board in boards for ranking in board.rankings) and (found := unpaired(boards)):
        raise UserError(f"{found[0]} Run both in one 'cfbench evaluate', or report on each alone.")


def setup_differences(first: Summary, second: Summary) -> Iterator[str]:
    ours, theirs = first.setup, second.setup
    if ours.examples != theirs.examples:
        yield f"their examples differ ({first.n} with seed {ours.seed}, against {second.n} with seed {theirs.seed})"
    elif ours.seed != theirs.seed or ours.method_seed != theirs.method_seed:
        yield f"their seeds differ ({ours.seed} and {ours.method_seed}, against {theirs.seed} and {theirs.method_seed})"
    if ours.model != theirs.model:
        named = [one.model | {"name": one.predictor["name"]} for one in (ours, theirs)]
        yield f"their predictors differ in {changed_keys(*named)}"
    if changed := changed_keys(*(one.model_dump(include={"task_version", "labels", "unit"}) for one in (ours, theirs))):
        yield f"their runs differ in {changed}"


def _kind(ranking: Ranking) -> str:
    return ranking.strategy.partition(":")[0]


def changed_keys(first: dict[str, Any], second: dict[str, Any]) -> str:
    named = []
    for key in first | second:
        if (values := (first.get(key), second.get(key)))[0] != values[1]:
            is_short = all(isinstance(one, str | int | float) and len(str(one)) <= LONGEST_VALUE for one in values)
            named.append(key.replace("_", " ") + (" ({} against {})".format(*values) if is_short else ""))
    return ", ".join(named)
