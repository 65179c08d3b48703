"""What the leaderboard shows: each suite's boards, the tables of its overall ranking, and who beats whom."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from cfbench.config.files import suite_files
from cfbench.core.digests import digest
from cfbench.core.files import file_name
from cfbench.leaderboard.rules import Marks, mark_of
from cfbench.leaderboard.standings import Standing, counted_boards, is_standardised, leader, oracle_gain, overall
from cfbench.leaderboard.suites import Suite, load_suite
from cfbench.reports.tables import TASK_COLUMNS, short_title, verdict
from cfbench.results.boards import Board, RankedMethod, Ranking, deciding_ranking, make_boards
from cfbench.results.cells import ABSENT, BLIND, Cell, Table, band, figure, of_columns
from cfbench.results.schema import ORACLE, RankingMetric, Result
from cfbench.results.scores import PASSES, CostUnit, Score, cost_unit, margin_name

MOST_NAMED = 9  # methods in one sentence
OWN_METHODS = ("cached-ablation", "leave-in-out", "stepwise-lrp")  # which the site names as the project's own
OVERALL_LEGEND = (
    "The rows are ordered by gain, which is {gain}, averaged over all examples. A rank such as 1–3 means that, by "
    "paired tests of that gain, the method could be anywhere from first to third. The {unit} column is its cost per "
    "example, as a geometric mean over the tasks.{meaning} For a task that a method did not run, its gain and cost are "
    "estimated from how it compares with the others on the tasks that it ran."
)
PASS_MEANING = (
    " A pass reads the example once, forward or backward. A gradient takes two for each statement or prediction."
)
BUDGETS = {"3 passes": 3.0, "10 passes": 10.0, "any": math.inf}
BUDGET_NOTE = (
    "Three passes allow one gradient. Ties counts the other methods within the budget that it does not beat "
    "significantly. Methods that use LRP may be covered by a patent."
)
ESTIMATED = (
    "≈ The method ran only some of that task's examples. Its score is estimated for all of them, from how it compares "
    "with the other methods on the ones that it ran."
)
UNRANKED = (
    "{names}: An overall rank needs results on at least {min_runs} of the suite's runs. Each run's own table ranks all "
    "its methods."
)


# A suite's boards and its overall table


class Group(NamedTuple):
    """The boards and overall ranking of one suite. Results that belong to no suite form a group with an empty name."""

    name: str
    description: str
    boards: list[Board]
    counted: list[Board]
    standings: list[Standing]
    is_standardised: bool
    min_runs: int  # for an overall rank
    explains: str = ""

    @property
    def ranked_count(self) -> int:
        return sum(standing.band is not None for standing in self.standings)

    @property
    def title(self) -> str:
        return f"The {self.name} suite" if self.name else "Your runs"

    @property
    def label(self) -> str:
        """The title as a part of a longer one."""
        return f"{self.name} suite" if self.name else "your runs"

    @property
    def page(self) -> str:
        """The file name of its head-to-head page."""
        return f"{file_name(f'{self.name}-suite' if self.name else 'your-runs')}.html"

    @property
    def strategies(self) -> str:
        return " or ".join(dict.fromkeys(deciding_ranking(board).strategy for board in self.counted))

    @property
    def scores(self) -> list[Score]:
        """One score for each heading. Drop has the same heading at any levels."""
        return list({board.score.heading: board.score for board in self.counted}.values())

    @property
    def margin_name(self) -> str:
        return " or ".join(dict.fromkeys(margin_name(board.largest.setup) for board in self.counted))

    @property
    def column_meaning(self) -> str:
        meanings = {
            "mask %": "the mean percent of the text that had to be replaced",
            "mask size": "the mean number of units that had to be replaced",
            **dict.fromkeys(("drop", "similarity drop"), f"the mean drop of the {self.margin_name}"),
        }
        return " or ".join(dict.fromkeys(meanings[score.heading] for score in self.scores))

    @property
    def gain_form(self) -> str:
        return "+.2f" if self.is_standardised else f"+{self.scores[0].form}"

    @property
    def legend(self) -> str:
        gain = f"random's {self.scores[0].heading} minus the method's"
        if self.is_standardised:
            gain = "the lead over random, in standard deviations of each task's scores"
        unit = self.cost_unit
        return OVERALL_LEGEND.format(gain=gain, unit=unit.name, meaning=PASS_MEANING * (unit is PASSES))

    @property
    def cost_unit(self) -> CostUnit:
        return cost_unit(summary for board in self.boards for summary in board.summaries)

    @property
    def columns(self) -> list[Board]:
        """The boards that have a column in the overall table."""
        return self.counted if len(self.counted) <= TASK_COLUMNS else []

    @property
    def estimate_note(self) -> str:
        """The note that explains ≈ in the overall table, or "" if the table has none."""
        entries = (entry for standing in self.standings for entry in standing.entries.values())
        return ESTIMATED if self.columns and any(entry.is_estimated for entry in entries) else ""

    @property
    def unranked_note(self) -> str:
        """The note on the methods that have too few runs for an overall rank, or "" if there are none."""
        names = ", ".join(one.method for one in self.standings if len(one.entries) < self.min_runs)
        return UNRANKED.format(names=names, min_runs=self.min_runs) if names and self.min_runs > 1 else ""

    @property
    def notices(self) -> list[str]:
        return notices([standing.results[0] for standing in self.standings])

    @property
    def failures(self) -> list[tuple[Board, str]]:
        """The boards that count in the overall ranking although they fail a validity check, with what fails."""
        return [(board, failed) for board in self.counted if (failed := failure(deciding_ranking(board)))]

    def page_of(self, board: Board) -> str:
        return f"{file_name(f'{self.name}-{board.task}')[:80]}-{board.id}.html"


def make_groups(results: Sequence[Result], metric: RankingMetric | None = None) -> list[Group]:
    """Group results by the suite that they were submitted to, in the suites' order."""
    by_suite = defaultdict(list)
    for result in results:
        submission = result.summary.submission
        by_suite[submission.suite if submission else ""].append(result)
    suites = {name: load_suite(name) for name in by_suite.keys() & suite_files().keys()}
    groups = []
    for name in sorted(by_suite, key=lambda name: (suites[name].order if name in suites else 0, name)):
        if boards := make_boards(by_suite[name], metric):
            groups += [group_of(boards, suites[name])] if name in suites else _groups_by_score(boards, name)
    return groups


def _groups_by_score(boards: list[Board], name: str) -> list[Group]:
    by_name = defaultdict(list)
    for board in boards:
        by_name[f"{name} similarity".strip() if board.largest.setup.by_similarity else name].append(board)
    return [_group(own, own_name) for own_name, own in sorted(by_name.items())]


def group_of(boards: list[Board], suite: Suite) -> Group:
    return _group(boards, suite.suite, suite.description, suite.min_runs)._replace(explains=suite.explains)


def _group(boards: list[Board], name: str, description: str = "", min_runs: int = 1) -> Group:
    counted = counted_boards(boards)
    min_runs = min(min_runs, len(counted))  # so that a part of a suite's results can be ranked on its own
    return Group(name, description, boards, counted, overall(boards, min_runs), is_standardised(boards), min_runs)


@cache
def method_page(method: str) -> str:
    """Return the file name of a method's page. Names stay distinct on file systems that ignore case."""
    plain = file_name(method).lower()[:80]
    return f"{plain}.html" if plain == method else f"{plain}-{digest(method, length=6)}.html"


def notices(results: Sequence[Result]) -> list[str]:
    """Return the methods' notices, such as one about a patent, each after the names of the methods that have it."""
    methods = defaultdict(list)
    for summary in (result.summary for result in results if result.summary.about.notice):
        methods[summary.about.notice].append(summary.method)
    return [f"{', '.join(names)}: {notice}" for notice, names in methods.items()]


def status(results: Sequence[Result], marks: Marks) -> str:
    """Return whether a maintainer has repeated all, some or none of these submitted results."""
    if not results[0].summary.submission:
        return ""
    repeated = sum(mark_of(result) in marks for result in results) if marks else 0
    if repeated == len(results):
        return "repeated"
    return "partly repeated" if repeated else "self-reported"


def failure(ranking: Ranking) -> str:
    """Return a phrase for the validity checks that the ranking fails, or ""."""
    phrases = [failure.phrase for failure in ranking.failures]
    if ranking.beats_blind is False:
        phrases.append(f"no method is significantly better than {ranking.best_blind}, which never asks the model")
    return ", and ".join(phrases)


def overall_rows(group: Group, marks: Marks) -> list[dict[str, Cell]]:
    """Return the rows of the overall table, which the first page and the Markdown share. The oracle's is first."""
    ceiling, unit = oracle_gain(group.boards), group.cost_unit
    best, columns = max([ceiling or 0, *(one.gain or 0 for one in group.standings)]), dict[str, Board]()
    for board in group.columns:
        name = short_title(board)
        if len(group.scores) > 1 or not (board.score.is_percent or group.name):
            name += f", {board.score.heading}"
        columns[f"{name} ({board.id})" if name in columns else name] = board

    def gain_cell(gain: float | None) -> Cell:
        bar = (60 * gain / best,) if gain and gain > 0 else ()
        return figure(gain, group.gain_form).highest_first()._replace(bar=bar)

    rows = []
    for place, one in enumerate(group.standings):
        row = {
            "rank": band(*one.band)._replace(order=place, best=one.band[0] == 1) if one.band else Cell(ABSENT),
            "method": _method_cell(one),
            "gain": gain_cell(one.gain),
            **{name: _task_cell(board.score, one.entries.get(board.id)) for name, board in columns.items()},
        }
        if not columns:
            row["tasks"] = Cell(f"{len(one.entries)} of {len(group.counted)}", order=-len(one.entries))
        cost = figure(one.costs.get(unit.name), unit.form)
        rows.append(row | {unit.name: cost, "status": Cell(status(one.results, marks))})
    if ceiling is None:
        return rows
    oracle = {"rank": Cell("", order=-1), "method": Cell(ORACLE, "ceiling", link="scores.html")}
    for name, board in columns.items():
        oracle[name] = figure(deciding_ranking(board).oracle_drop, board.score.form).highest_first()
    return [dict.fromkeys(rows[0], Cell("")) | oracle | {"gain": gain_cell(ceiling)}, *rows]


def _method_cell(one: Standing) -> Cell:
    return Cell(one.method, BLIND if one.is_blind else "", link=f"methods/{method_page(one.method)}")


def by_budget(group: Group) -> Iterator[Table]:
    """Yield a table of the best ranked method within each budget, and without LRP, if the passes are known."""
    ranked = [one for one in group.standings if one.band and one.costs.get(PASSES.name) and not one.is_blind]
    passes = {one.method: round(one.costs[PASSES.name], 1) for one in ranked}
    choices = {name: [one for one in ranked if passes[one.method] <= most] for name, most in BUDGETS.items()}
    without_lrp = [one for one in ranked if "LRP" not in one.results[0].summary.about.notice]
    if without_lrp != ranked:
        choices["any, without LRP"] = without_lrp
    rows = [
        {
            "budget": Cell(name),
            "method": _method_cell(own[0]),
            "gain": figure(own[0].gain, group.gain_form),
            PASSES.name: figure(passes[own[0].method], PASSES.form),
            "ties": Cell(str(sum(one.method not in own[0].beats for one in own[1:]))),
        }
        for name, own in choices.items()
        if own
    ]
    if len(ranked) > 1 and group.cost_unit is PASSES:
        yield of_columns("The best method for a budget", rows, 2, [BUDGET_NOTE])


def _task_cell(score: Score, entry: RankedMethod | None) -> Cell:
    if not entry:
        return Cell(ABSENT)
    text = "≈" * entry.is_estimated + figure(entry.adjusted_mean, score.form).text
    return Cell(text, best=entry.rank == 1, order=score.sign * entry.adjusted_mean)


# Two methods head to head. Their rank bands can overlap although one is significantly better, since a band also depends
# on all other methods.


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
    where, own = f"In the {group.label}, " * bool(group.name), ", cfbench's own method," * (first.method in OWN_METHODS)
    return " ".join([f"{where}{first.method}{own} {place}.", *sentences])


def _listed(standings: Sequence[Standing]) -> str:
    names = [f"the blind baseline {one.method}" if one.is_blind else one.method for one in standings]
    if len(names) > MOST_NAMED:
        names[MOST_NAMED - 1 :] = [f"{len(names) - MOST_NAMED + 1} others"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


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
