"""The tables and sentences about one board's rankings, which reports, the site and `cfbench evaluate` share."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice

from cfbench.core.text import Decision
from cfbench.results.answer import Answer, breakdown
from cfbench.results.boards import Board, RankedMethod, Ranking, how_to_get_drops
from cfbench.results.cells import (
    ABSENT,
    BLIND,
    OWN_PERTURBATION,
    Cell,
    Table,
    band,
    figure,
    method_cell,
    of_columns,
    ranged,
)
from cfbench.results.comparisons import AllPairs
from cfbench.results.measure import measures
from cfbench.results.schema import BASELINE, Summary
from cfbench.results.scores import cost_unit, level_name

INTERVALS_AND_RANKS = (
    "Brackets show 95% confidence intervals over the examples. A * means p < 0.05 in a paired test, corrected for all "
    "pairs of methods. The same tests give the ranks: 1–3 means that the method could be anywhere from first to third."
)
UNINFORMATIVE = f"‡ Uninformative: on these examples, not even the oracle beats {BASELINE} significantly."
UNEQUAL_SAMPLES = (
    "The methods ran different numbers of examples (n). A score is the mean over the method's own examples. Gains and "
    "ranks compare each pair on the examples that both have, so their order can differ from that of the scores."
)
LOWERED: dict[Decision, str] = {
    "label": "the model's margin between its prediction and the runner-up",
    "choice": "the model's margin between its prediction and the runner-up",
    "answer": "the answer's log-probability",
}
SIMILARITY = (
    "Similarity drop is how far the edits lower the logarithm of the share of words that the answer has in common with "
    "the one that the model then writes: higher is more faithful. It can't be compared with a drop in log-probability."
)
TASK_COLUMNS = 8  # the most tasks that stand side by side in one table
LONGEST_HEADING = 20
FIRST_LEVEL_WARNING_PERCENT = 50  # of the examples that the best method flips at the first level


def legend(boards: Sequence[Board]) -> str:
    """Explain the scores, gains and marks in these boards' rankings."""
    rankings = [ranking for board in boards for ranking in board.rankings]
    sentences = []
    if any(ranking.decision == "answer" and not ranking.largest.summary.setup.by_statement for ranking in rankings):
        sentences.append("An answer flips when greedy decoding would no longer write it.")
    for score in dict.fromkeys(ranking.score for ranking in rankings):
        if score.by_similarity:
            sentences.append(SIMILARITY)
            continue
        if score.is_drop:
            by_drop = (ranking for ranking in rankings if ranking.score.is_drop and not ranking.score.by_similarity)
            lowered = dict.fromkeys(LOWERED[ranking.decision] for ranking in by_drop)
            sentences.append(
                f"Drop is how far the edits lower {' or '.join(lowered)}, averaged over the levels: higher is more "
                f"faithful. Gain is the method's drop minus {BASELINE}'s."
            )
            continue
        last = {ranking.selection.values[-1] for ranking in rankings if ranking.score == score}
        sentences.append(
            f"{score.heading.capitalize()} is the mean {'number' if score.top_k else 'share'} of a text's units that "
            "had to be replaced to flip the prediction: lower is more faithful. An example that never flips counts as "
            f"{level_name(max(last), score.top_k) if len(last) == 1 else 'the last level'}. "
            f"Gain is {BASELINE}'s {score.heading} minus the method's."
        )
    if any(ranking.best_blind for ranking in rankings):
        sentences.append(
            "A blind baseline never asks the model. Over blind is the method's gain over the best blind baseline."
        )
    return " ".join([*dict.fromkeys(sentences), INTERVALS_AND_RANKS])


def measure_tables(board: Board, place: str) -> list[Table]:
    """Return the tables of the measures that are shown in this place."""
    shown = (measure for measure in measures() if place in measure.places and board.rows_of(measure))
    return [table for measure in shown for table in measure.tables(board.rows_of(measure), board)]


# Rankings


def _cells(entry: RankedMethod, is_brief: bool = False) -> dict[str, Cell]:
    """Return the cells of a ranking's row that every table of it has."""
    score, row = entry.ranking.score, entry.row(is_brief)
    own = ranged(row, score.metric, score.form)
    return {
        "method": method_cell(row),
        "rank": band(row["rank"], row["worst_rank"]),
        "n": figure(row["examples"], "d").highest_first(),
        score.heading: own.highest_first() if score.is_drop else own,
        "flip %": figure(row["flip_rate"]).highest_first(),
        "gain": score.gain(row).highest_first(),
        "over blind": score.gain(row, "gain_over_blind", "p_over_blind").highest_first(),
    }


def page_rows(ranking: Ranking) -> list[dict[str, Cell]]:
    """Return a ranking's rows for a web page, on which a bar shows each score's interval and the gains have none."""
    score, rows, unit = ranking.score, [], cost_unit(entry.summary for entry in ranking.entries)
    ends: Sequence[float] = ranking.selection.values
    if score.is_drop:
        ends = [0, *(end for entry in ranking.entries for end in entry.score.interval)]
    least, per_point = min(ends), 100 / (max(ends) - min(ends) or 1)
    for place, entry in enumerate(ranking.entries):
        cells, (mean, (low, high)) = _cells(entry, is_brief=True), entry.score
        bar = tuple((value - least) * per_point for value in (low, mean, high))
        rows.append(
            {
                "method": cells["method"],
                "rank": cells["rank"]._replace(order=place),
                "n": cells["n"] if ranking.has_unequal_samples else Cell(""),
                score.heading: cells[score.heading],
                "more faithful →" if score.is_drop else "← more faithful": Cell("", bar=bar),
                **{name: cells[name]._replace(detail="") for name in ("flip %", "gain", "over blind")},
                unit.name: figure(unit.of(entry.summary), unit.form),
            }
        )
    return rows


def details(board: Board, rankings: Sequence[Ranking] = ()) -> Table:
    """Return these rankings of the board, or all, one below the other."""
    rankings = rankings or board.rankings
    shows_n = len({run.ids for ranking in board.rankings for run in ranking.results.values()}) > 1
    rows = [_details(entry, shows_n) for ranking in rankings for entry in ranking.entries]
    notes = [*footnotes(rankings), *over_blind(rankings)]
    if doubts := [ranking for ranking in rankings if _is_in_doubt(ranking)]:
        strategies = ", ".join(ranking.title for ranking in doubts)
        notes.append(f"No method beats {BASELINE} under {strategies}. --control oracle shows whether any could.")
    warnings = [*about_blind(rankings), *about_metric(rankings, board.score.is_drop)]
    return replace(of_columns("Rankings", rows, 2, notes), warnings=warnings)


def _details(entry: RankedMethod, shows_n: bool) -> dict[str, Cell]:
    cells, ranking = _cells(entry), entry.ranking
    for name in ("method", ranking.score.heading):
        cells[name] = cells[name]._replace(best=_leads(entry))
    shown = {
        "rank": len(ranking.entries) > 1,
        "n": shows_n,
        "gain": entry.against_baseline,
        "over blind": entry.against_blind,
    }
    return {
        "strategy": Cell(_title(ranking)),
        **{name: cell if shown.get(name, True) else Cell("") for name, cell in cells.items()},
        "changed other text %": figure(entry.figures.changed_other_text or None),
        "unscored edits": figure(entry.figures.unscored_steps or None, "d"),
    }


def details_by_metric(board: Board) -> list[Table]:
    """Return a table of rankings for each metric, so that a column of gains has one unit."""
    groups = {one.score: [other for other in board.rankings if other.score == one.score] for one in board.rankings}
    if len(groups) == 1:
        return [details(board)]
    return [replace(details(board, own), title=f"Rankings by {score.heading}") for score, own in groups.items()]


def overview(board: Board, rankings: Sequence[Ranking] = ()) -> Table:
    """Return the score of every method in these rankings of the board, or in all."""
    score, rankings, rows = rankings[0].score if rankings else board.score, rankings or board.rankings, []
    for summary in board.summaries:
        cells = [_overview_cell(ranking, summary.method) for ranking in rankings]
        rows.append([Cell(summary.method, BLIND if summary.is_blind else ""), *cells])
    titles = [_title(own) + ("" if own.score == score else f" ({own.score.heading})") for own in rankings]
    notes = ["Bold: no method is significantly better.", *footnotes(rankings)]
    return Table(f"{score.heading.capitalize()} by strategy", ["method", *titles], rows, notes=notes)


def by_task(boards: Sequence[Board]) -> Iterator[Table]:
    """Yield a table of methods by tasks for each strategy and score that several boards have."""
    titles, groups = Counter(map(short_title, boards)), defaultdict[str, dict[str, Ranking]](dict)
    for board in boards:
        name = short_title(board) + f" ({board.id})" * (titles[short_title(board)] > 1)
        for ranking in board.rankings:
            groups[f"{ranking.score.heading.capitalize()} under {ranking.title}, by task"][name] = ranking
    for title, rankings in groups.items():
        for start in range(0, len(rankings), TASK_COLUMNS) if len(rankings) > 1 else ():
            part = dict(islice(rankings.items(), start, start + TASK_COLUMNS))
            blind = {entry.method: entry.summary.is_blind for ranking in part.values() for entry in ranking.entries}
            rows = [
                [Cell(method, BLIND * is_blind), *(_overview_cell(ranking, method) for ranking in part.values())]
                for method, is_blind in sorted(blind.items())
            ]
            notes = ["Bold: no method is significantly better on that task.", *footnotes(list(part.values()))]
            more = f", part {start // TASK_COLUMNS + 1}" * (len(rankings) > TASK_COLUMNS)
            yield Table(title + more, ["method", *part], rows, notes=notes)


def short_name(predictor: str) -> str:
    """Return the first word of a model's name and any size in it, such as "SmolLM2-135M", for a column heading."""
    first, *others = re.split(r"(?!-t5)[-_+]", predictor.rstrip("/").rpartition("/")[2].removeprefix("nli-"))
    return "-".join([first, *(word for word in others if re.fullmatch(r"(?i)[\d.]+[mb]", word))]) or predictor


def short_title(board: Board) -> str:
    """Return a column heading for a board. A long task name, such as a BLiMP paradigm's, keeps its first word."""
    task = board.task if len(board.task) <= LONGEST_HEADING else f"{board.task.partition('_')[0][:LONGEST_HEADING]}…"
    return f"{task}, {short_name(board.predictor)}"


def _overview_cell(ranking: Ranking, method: str) -> Cell:
    if not (entry := ranking.entry(method)):
        return Cell(ABSENT)
    cell = figure(entry.score.mean, ranking.score.form, mark="†" * entry.is_own_perturbation)
    size = f"(n {entry.summary.n})" if ranking.has_unequal_samples else ""
    return cell._replace(detail=size, best=_leads(entry))


def _title(ranking: Ranking) -> str:
    return f"{ranking.title}‡" if ranking.uninformative else ranking.title


def footnotes(rankings: Sequence[Ranking], with_strategies: bool = True) -> list[str]:
    """Explain the marks in a table of these rankings, which may have the strategies' names in it."""
    notes = []
    if any(entry.is_own_perturbation for ranking in rankings for entry in ranking.entries):
        notes.append(OWN_PERTURBATION)
    if with_strategies and any(ranking.uninformative for ranking in rankings):
        notes.append(UNINFORMATIVE)
    if any(ranking.has_unequal_samples for ranking in rankings):
        notes.append(UNEQUAL_SAMPLES)
    return notes


def _is_in_doubt(ranking: Ranking) -> bool:
    """Return whether no method beats the baseline, and the oracle was not run to show whether any could."""
    gains = [entry.against_baseline for entry in ranking.entries if entry.against_baseline]
    return bool(gains) and ranking.uninformative is None and not any(comparison.is_better for comparison in gains)


def _leads(entry: RankedMethod) -> bool:
    """Return whether the method shares the first rank, in a ranking where some method does not."""
    return entry.rank == 1 and any(other.rank > 1 for other in reversed(entry.ranking.entries))


# Costs, and groups of examples


def costs(board: Board) -> Table:
    """Return each method's mean cost per example, and its failures."""
    rows = [
        {"method": Cell(run.method), **_cost(run), "failures": Cell(f"{run.failures} of {run.n}")}
        for run in sorted(board.summaries, key=lambda run: run.cost is None)
    ]
    notes = [f"{run.method}: {run.about.notice}" for run in board.summaries if run.about.notice]
    notes += [f"{run.method} was computed elsewhere, at an unknown cost." for run in board.summaries if not run.cost]
    notes += [
        f"{run.method} was fitted once, for {run.fit_cost.tokens:,} tokens and {run.fit_cost.seconds:,.0f} seconds."
        for run in board.summaries
        if run.fit_cost
    ]
    return of_columns("Cost per example", rows, notes=notes)


def _cost(summary: Summary) -> dict[str, Cell]:
    if (cost := summary.cost) is None:
        return {}
    examples = summary.n
    return {
        "passes": figure(summary.passes, ",.1f"),
        "tokens forward": figure(cost.forward_tokens / examples, ",.0f"),
        "tokens backward": figure(cost.backward_tokens / examples, ",.0f"),
        "generator tokens": figure(cost.generator_tokens / examples or None, ",.0f"),
        # Entries come from different machines, so their times can't be compared.
        "seconds": figure(None if summary.submission else cost.seconds / examples, ".2f"),
    }


def breakdown_table(board: Board, answer: Answer) -> Table:
    """Return the recommended method's and the baseline's score in each group of examples."""
    method, score, lines = answer.method or answer.best, board.score, []
    for (by, group), rows in groupby(breakdown(board), lambda row: (row["by"], row["group"])):
        by_method = {row["method"]: row for row in rows}
        best = min(by_method.values(), key=lambda row: score.sign * row[score.metric])
        line = {"by": Cell(by), "group": Cell(group), "examples": figure(by_method.get(method, best)["examples"], "d")}
        line |= {
            f"{name} {'%' if score.is_percent else score.heading}": figure(by_method[name][score.metric], score.form)
            for name in (method, BASELINE)
            if name in by_method
        }
        if row := by_method.get(method):
            line["gain"] = ranged(row, "gain", f"+{score.form}")
        leader = Cell(best["method"], f"({best[score.metric]:z{score.form}})")
        lines.append(line | {"highest" if score.is_drop else "lowest": leader})
    note = (
        f"{score.heading.capitalize()} by {'predicted class, by length,' if board.decision == 'label' else 'length'} "
        "and by whether the prediction was right. Small groups are noisy."
    )
    return of_columns("Breakdown", lines, 2, [note])


# Sentences: two methods compared, blind baselines, and a metric that can't tell the methods apart


def verdicts(boards: Sequence[Board], method: str, other: str) -> Iterator[str]:
    """Yield a sentence for each ranking that has both methods. The tests are not corrected for each other."""
    for board in boards:
        for ranking in board.rankings:
            if {method, other} <= ranking.results.keys():
                yield f"On {board.title} (set-up {board.id}) under {ranking.title}, {verdict(ranking, method, other)}"


def verdict(ranking: Ranking, method: str, other: str) -> str:
    test = AllPairs({name: ranking.losses[name] for name in (method, other)}, ranking.tests.planned_sizes).pair(
        method, other
    )
    score, n, (gain, (low, high)) = ranking.score, len(test.differences), test.gain
    own, theirs = (format(ranking.shared_score(*pair), f"z{score.form}") for pair in ((method, other), (other, method)))
    if test.significant:
        outcome = f"{method} is {'better' if test.is_better else 'worse'} than {other}"
    else:
        outcome = f"{method} is not significantly different from {other}"
    examples = f"the {n:,} examples that both have" if n < len(ranking.ids) else f"{n:,} examples"
    p_value = "p < 0.001" if test.p_value < 0.001 else f"p = {test.p_value:.3f}"
    interval = f"95% interval {low:z{score.form}} to {high:z{score.form}}"
    sentence = (
        f"{outcome}: its {score.heading} is {own} against {theirs} on {examples}, a gain of "
        f"{score.amount(gain, f'+z{score.form}')} ({interval}, {p_value})."
    )
    if not test.significant and (needed := test.examples_for(gain)):
        sentence += f" About {max(needed, n + 1):,} examples would show whether that difference is real."
    return sentence


def about_blind(rankings: Sequence[Ranking]) -> Iterator[str]:
    for ranking in rankings:
        if ranking.beats_blind is False:
            yield (
                f"Under {ranking.title}, no method is significantly better than {ranking.best_blind}, which never "
                "asks the model. So this ranking does not show that any method explains this model in particular."
            )


def over_blind(rankings: Sequence[Ranking]) -> Iterator[str]:
    """Yield, for each ranking in which some do, the methods that beat the best blind baseline."""
    for ranking in rankings:
        if better := [one.method for one in ranking.entries if one.against_blind and one.against_blind.is_better]:
            yield f"Significantly better than {ranking.best_blind} under {ranking.title}: {', '.join(better)}."


def _about_given_answers(rankings: Sequence[Ranking]) -> Iterator[str]:
    summary = rankings[0].largest.summary
    if 0 < summary.can_flip < summary.n:
        advice = "" if all(ranking.score.is_drop for ranking in rankings) else " Add --metric drop to rank on all."
        yield (
            f"Flips are counted on only {summary.can_flip} of {summary.n} examples, because the model would not write "
            f"the other given answers by itself. Drop counts every example.{advice}"
        )


def about_metric(rankings: Sequence[Ranking], has_drop: bool = False) -> Iterator[str]:
    """Yield a sentence for each way in which mask % falls short in these rankings, which are of one board.

    If that board `has_drop` under another strategy, it needs no advice on telling good methods apart.
    """
    for ranking in rankings:
        if ranking.lacking_drops:
            yield (
                f"Under {ranking.title}, methods are ranked by {ranking.score.heading} and not by drop. "
                + how_to_get_drops(ranking.lacking_drops)
            )
    first, score = rankings[0].selection.values[0], rankings[0].score.by_flips
    for reason in dict.fromkeys(one.without_mask_percent for one in rankings if not one.wants_drop):
        if reason:
            yield f"Methods are ranked by drop and not by {score.heading}, because {reason}."
    yield from _about_given_answers(rankings)
    shares = []
    for ranking in rankings:
        leader = next((entry for entry in ranking.entries if not ranking.is_reference(entry.method)), None)
        share = leader.figures.flip_curve.get(first, 0) if leader else 0
        if leader and not ranking.score.is_drop and share > FIRST_LEVEL_WARNING_PERCENT:
            shares.append(f"{share:.0f}% for {leader.method} under {ranking.title}")
    if shares and not has_drop:
        options = ["--metric drop"]
        if not score.top_k and first > 2:
            options.append("--levels 2,5,10")
        if not score.top_k or first > 1:
            options.append("--top-k 1,2,3")
        yield (
            f"Most examples flip at the first level, {level_name(first, score.top_k)} ({', '.join(shares)}), so "
            f"{score.heading} can hardly tell good methods apart. Evaluate with {' or '.join(options)}."
        )
