"""All that a report says, as rows. docs/reports.md describes their keys."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import fmean

from cfbench.analysis.agreement import agreement, agreement_differences
from cfbench.analysis.boards import Board, Ranking
from cfbench.analysis.comparisons import Comparison, compare
from cfbench.analysis.pairing import unpaired
from cfbench.analysis.rows import Findings, Row, place, tested, with_interval
from cfbench.analysis.seeds import across_seeds
from cfbench.analysis.validity import ground_truth, validity
from cfbench.names import BASELINE, ORACLE, PLACEBO, REVERSED
from cfbench.results.schema import RULE_THRESHOLD, Record, first_flip_levels
from cfbench.results.statistics import estimate, share

DEFAULT_DIFFERENCE = 2.0  # points of mask %


def find_all(boards: Sequence[Board], difference: float = DEFAULT_DIFFERENCE) -> Findings:
    """`difference` is the one for which comparisons say how many examples it would need."""
    planted = [board for board in boards if board.summaries[0].shortcut]

    def by_ranking(rows: Callable[[Ranking], Iterable[Row]]) -> list[Row]:
        return [row for board in boards for row in of_rankings(board, rows)]

    def by_board(rows: Callable[[Board], Iterable[Row]], some: Sequence[Board]) -> list[Row]:
        return [place(board) | row for board in some for row in rows(board)]

    return {
        "setups": by_board(_setup, boards),
        "rankings": by_ranking(_rankings),
        "against_random": by_ranking(lambda ranking: _against_random(ranking, difference)),
        "between_methods": by_ranking(lambda ranking: _between_methods(ranking, difference)),
        "flip_curves": by_ranking(_flip_curves),
        "fitness": by_ranking(fitness),
        "controls": by_ranking(controls),
        "out_of_distribution": by_ranking(out_of_distribution),
        "classic": by_ranking(classic),
        "agreement": by_board(agreement, boards),
        "agreement_difference": list(agreement_differences(boards)),
        "seeds": list(across_seeds(boards)),
        "shortcuts": by_board(_shortcut, planted),
        "ground_truth": by_board(ground_truth, planted),
        "validity": by_board(validity, planted),
        "unpaired": [one._asdict() for one in unpaired(boards)],
    }


def of_rankings(board: Board, rows: Callable[[Ranking], Iterable[Row]]) -> list[Row]:
    return [place(board) | {"strategy": ranking.title} | row for ranking in board.rankings for row in rows(ranking)]


def _setup(board: Board) -> Iterator[Row]:
    summary = board.summaries[0]
    yield {"examples": summary.n, "accuracy": summary.accuracy} | summary.setup.model_dump(
        include={"unit", "seed", "method_seed"}
    )


def _shortcut(board: Board) -> Iterator[Row]:
    if check := board.summaries[0].shortcut:
        yield check.model_dump() | {"is_followed": check.followed >= RULE_THRESHOLD}


def _rankings(ranking: Ranking) -> Iterator[Row]:
    for entry in ranking.entries:
        summary, figures = ranking.results[entry.method].summary, entry.figures
        yield {
            "method": entry.method,
            "rank": entry.rank,
            "worst_rank": entry.worst_rank,
            **with_interval("mask_percent", (figures.mask_percent, figures.mask_percent_ci)),
            **with_interval("flip_rate", (figures.flip_rate, figures.flip_rate_ci)),
            **tested(entry.against_baseline),
            "own_perturbation": entry.is_own_perturbation,
            "uninformative": ranking.uninformative,
            "examples": summary.n,
            "failures": summary.failures,
            "tokens": summary.mean_tokens,
        }


def _against_random(ranking: Ranking, difference: float) -> Iterator[Row]:
    for entry in ranking.entries:
        if entry.against_baseline:
            yield {"method": entry.method} | _sized(entry.against_baseline, difference)


def _between_methods(ranking: Ranking, difference: float) -> Iterator[Row]:
    neighbours = set(pairwise(entry.method for entry in ranking.entries))
    for pair in ranking.pairs:
        names = {"method": pair.method, "other": pair.other, "neighbours": (pair.method, pair.other) in neighbours}
        yield names | _sized(pair, difference)


def _sized(comparison: Comparison, difference: float) -> Row:
    return tested(comparison) | {
        "examples_needed": comparison.examples_for(float(comparison.differences.mean())),
        "difference": difference,
        "examples_for_difference": comparison.examples_for(difference),
    }


def _flip_curves(ranking: Ranking) -> Iterator[Row]:
    for entry in ranking.entries:
        n = ranking.results[entry.method].summary.n
        for level, percent in entry.figures.flip_curve.items():
            yield {"method": entry.method, "level": level} | with_interval(
                "flipped", share(round(percent * n / 100), n)
            )


def fitness(ranking: Ranking) -> Iterator[Row]:
    if ranking.is_editor:
        found = ranking.fitness
        ood = found and found.out_of_distribution
        figures = [entry.figures for entry in ranking.entries]
        unchanged = [(one.changed_nothing, one.steps) for one in figures if one.changed_nothing is not None]
        keys = ("examples", "toward_foil", "toward_target", "p_value", "steers")
        yield {key: getattr(found, key, None) for key in keys} | {
            "changed_nothing": fmean(*zip(*unchanged, strict=True)) if unchanged else None,
            "out_of_distribution": ood.percent if ood else None,
            "ood_meaningful": ood.meaningful if ood else None,
        }


def controls(ranking: Ranking) -> Iterator[Row]:
    """A row's gain is the method's over its control. The oracle's is over the baseline."""
    strategy = ranking.strategy

    def row(control: str, method: str | None, records: list[Record], comparison: Comparison | None) -> Row:
        flips = [bool(record.strategies[strategy].controls[control].flipped_at) for record in records]
        mask_percent = with_interval("mask_percent", estimate(first_flip_levels(records, strategy, control)))
        return {"control": control, "method": method, **mask_percent, "flip_rate": 100 * fmean(flips)} | tested(
            comparison
        )

    if ranking.oracle_records:
        yield row(ORACLE, None, ranking.oracle_records, ranking.oracle_against(BASELINE))
    for control in (PLACEBO, REVERSED):
        results = {entry.method: ranking.results[entry.method] for entry in ranking.entries}
        runs = {method: own.records for method, own in results.items() if own.has_control(strategy, control)}
        controlled = {f"{method} {control}": first_flip_levels(own, strategy, control) for method, own in runs.items()}
        for one in compare(ranking.levels | controlled, list(zip(runs, controlled, strict=True))):
            yield row(control, one.method, runs[one.method], one)


def out_of_distribution(ranking: Ranking) -> Iterator[Row]:
    for entry in ranking.entries:
        if found := entry.figures.out_of_distribution:
            yield {"method": entry.method} | found.model_dump()


def classic(ranking: Ranking) -> Iterator[Row]:
    for entry in ranking.entries:
        for metric, found in entry.figures.classic.items():
            levels = {f"at_{level}": value for level, value in found.by_level.items()}
            value = with_interval("value", (found.mean, found.interval))
            yield {"method": entry.method, "metric": metric, **value, "examples": found.examples, **levels}
