"""Results arranged for showing: a board for each set-up, and on it a ranking for each strategy."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cfbench.digests import digest
from cfbench.errors import UserError
from cfbench.results.files import setup_id
from cfbench.results.metrics import Estimate, gain
from cfbench.results.schema import Figures, Result, Summary

BASELINE = "random"


@dataclass(frozen=True)
class Entry:
    rank: int
    method: str
    figures: Figures
    gain: Estimate | None  # over the baseline, where that was run


@dataclass(frozen=True)
class Ranking:
    strategy: str
    description: str
    entries: list[Entry]  # best first

    def entry(self, method: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.method == method), None)


@dataclass(frozen=True)
class Board:
    id: str
    summaries: list[Summary]  # one for each method, in the order of the first ranking
    rankings: list[Ranking]  # editors first

    @property
    def title(self) -> str:
        return f"{self.summaries[0].task} · {self.summaries[0].setup.predictor['name']}"

    @property
    def caption(self) -> str:
        first = self.summaries[0]
        predictor = first.setup.predictor
        prompt = f", {predictor['prompt_style']} prompt" if "prompt_style" in predictor else ""
        unit = "" if first.setup.unit == "token" else f" in {first.setup.unit}s"
        return (
            f"{first.n} examples{unit}, seed {first.setup.seed}, accuracy {first.accuracy:.1%}{prompt}, "
            f"{predictor['dtype']}, set-up {self.id}"
        )

    @property
    def data_description(self) -> str:
        return self.summaries[0].config.get("task", {}).get("description", "")


def make_boards(results: Sequence[Result]) -> list[Board]:
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.summary.task, setup_id(result.summary.task, result.summary.setup)].append(result)
    return [_board(id_, groups[task, id_]) for task, id_ in sorted(groups)]


def _board(id_: str, results: list[Result]) -> Board:
    if len({frozenset(record.id for record in result.records) for result in results}) > 1:
        raise UserError(f"The results of set-up {id_} hold different examples. Run the changed ones again.")
    # Editors of one name but other weights or settings are different strategies.
    columns: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        for strategy, identity in result.summary.strategies.items():
            columns[strategy, digest(identity)[:6]].append(result)
    names = [strategy for strategy, _ in columns]
    in_order = sorted(columns, key=lambda key: "model" not in columns[key][0].summary.strategies[key[0]])
    rankings = [
        _ranking(
            strategy, f"{strategy} ({variant})" if names.count(strategy) > 1 else strategy, columns[strategy, variant]
        )
        for strategy, variant in in_order
    ]
    summaries = {result.summary.method: result.summary for result in results}
    methods = dict.fromkeys(entry.method for ranking in rankings for entry in ranking.entries)
    return Board(id_, [summaries[method] for method in methods], rankings)


def _ranking(strategy: str, title: str, results: list[Result]) -> Ranking:
    by_method: dict[str, Result] = {}
    for result in results:
        summary = result.summary
        if by_method.setdefault(summary.method, result).summary.results[strategy] != summary.results[strategy]:
            raise UserError(
                f"There are two different results of '{summary.method}' on {summary.task} under {strategy} with the "
                "same set-up. Leave one out, or rename one method."
            )
    baseline = by_method.get(BASELINE)
    scores = {method: result.summary.results[strategy].mask_percent for method, result in by_method.items()}
    entries = [
        Entry(
            rank=1 + sum(other < scores[method] for other in scores.values()),
            method=method,
            figures=result.summary.results[strategy],
            gain=gain(result.records, baseline.records, strategy) if baseline and method != BASELINE else None,
        )
        for method, result in by_method.items()
    ]
    entries.sort(key=lambda entry: (entry.rank, entry.method))
    return Ranking(title, _describe(results[0].summary, strategy), entries)


def _describe(summary: Summary, strategy: str) -> str:
    identity = summary.strategies[strategy]
    if "model" in identity:
        return "{kind} editor on {model}, {decoding}, guidance {guidance:g}".format_map(identity)
    return f"stand-in: {identity['stand_in']}" if "stand_in" in identity else ""
