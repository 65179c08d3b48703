"""Reviewing entries: validating a pull request's results, repeating them, and trying new edits and examples.

An entry's code runs only through isolation.py, which is imported late because it needs torch.
"""

import random
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from cfbench.attribution.registry import find_methods, method_files
from cfbench.config.files import suite_files
from cfbench.config.profile import NEUTRAL
from cfbench.config.settings import Settings
from cfbench.config.task import TWIN
from cfbench.core.console import note
from cfbench.core.errors import UserError
from cfbench.core.selection import Levels
from cfbench.core.text import example_id
from cfbench.leaderboard.contents import group_of, make_groups
from cfbench.leaderboard.rules import (
    ALL_SUITES,
    DIFFERING_SHARE,
    DROP_TOLERANCE,
    check_suites,
    require_fit,
    require_untouched,
    why_outdated,
)
from cfbench.leaderboard.running import Job, bare_plan, pinned_examples, plan_of, run_afresh
from cfbench.leaderboard.site import write_site
from cfbench.leaderboard.standings import leader
from cfbench.leaderboard.suites import (
    BOARD,
    DEFAULT_SUITE,
    METHODS,
    REVIEWED_SUITES,
    Pin,
    Suite,
    SuiteRun,
    load_suite,
    run_name,
)
from cfbench.reports import tables
from cfbench.reports.rendering import markdown_table, markdown_text
from cfbench.results.boards import deciding_ranking, make_boards
from cfbench.results.cells import band
from cfbench.results.files import summaries_in
from cfbench.results.schema import Record, Result, by_example, counted_levels, example_means, in_id_order, margin_drops

DRAWN_COST_SHARE = 0.01  # how much the cost of a method that samples from a generator may vary between processors


def review_change(change: Path, base: Path, suite_name: str | None = None) -> Iterator[str]:
    """Yield the review as paragraphs of Markdown.

    `change` and `base` are checkouts. The running cfbench must be the base's, not the change's. Without a suite's name,
    new methods run on each of `REVIEWED_SUITES` that the change adds results to, or else on the default one.
    """
    if Path(__file__).resolve().is_relative_to(change.resolve() / "cfbench"):
        raise UserError(
            "cfbench is running from the change's own checkout, so it would treat the new methods as built in. "
            "Run the base's cfbench."
        )
    suites = [load_suite(suite_name)] if suite_name else []
    added, stored = set(require_untouched(change / BOARD, base / BOARD)), {}
    if summaries_in(change / BOARD):
        own_file = suite_name if suite_name not in suite_files() else None
        checked = check_suites([change / BOARD], own_file or ALL_SUITES)
        stored = {path: entry for _, by_path in checked for path, entry in by_path.items()}
        with TemporaryDirectory() as folder:  # check that no entry breaks the site's build
            write_site(make_groups(list(stored.values())), {}, Path(folder))
    submitted = [entry for path, entry in stored.items() if path in added]
    yield f"All {len(stored)} results follow from their records and fit their suites. {len(submitted)} are new."
    entered = list(dict.fromkeys(map(_suite_of, submitted)))
    suites = suites or list(map(load_suite, [name for name in REVIEWED_SUITES if name in entered] or [DEFAULT_SUITE]))
    ran: dict[str, list[Result]] = {}
    with TemporaryDirectory() as folder:
        # Copy only the new files, because a changed copy of a built-in method would clash with the base's.
        for path in (change / METHODS).glob("*.py"):
            if not (base / METHODS / path.name).exists():
                shutil.copy(path, folder)
        if not method_files(Path(folder)):
            yield markdown_text(f"No new file in {METHODS}/ has a method.")
        for suite in suites if method_files(Path(folder)) else ():
            earlier = [entry for path, entry in stored.items() if path not in added]
            ran[suite.suite] = yield from _review_methods(
                suite, Path(folder), _of_suite(submitted, suite.suite), _of_suite(earlier, suite.suite)
            )
    for entry in submitted:
        if _method_and_run(entry) not in map(_method_and_run, ran.get(_suite_of(entry), ())):
            said = f"Not repeated here: {' on '.join(_method_and_run(entry))}, of the {_suite_of(entry)} suite."
            if any(repeat_edits(suite, entry) for suite in suites if suite.suite == _suite_of(entry)):
                said += " Its edits and margins do follow from its submitted scores."
            yield markdown_text(said)
    for name in dict.fromkeys([*ran, *entered]):
        new = _of_suite(submitted, name)
        trials = [one for one in ran.get(name, ()) if _method_and_run(one) not in map(_method_and_run, new)]
        for suite in (one for one in suites if one.suite == name):
            yield from check_new_edits(suite, [*new, *trials])
        yield from _standing([*_of_suite(stored.values(), name), *trials], [*new, *trials])


def _review_methods(
    suite: Suite, code: Path, submitted: Sequence[Result], board: Sequence[Result]
) -> Generator[str, None, list[Result]]:
    """Validate and run the methods in `code`, with their submitted options or else their defaults.

    Yields paragraphs for the review, and returns the results.
    """
    from cfbench.leaderboard.isolation import run_isolated

    if outdated := {run.name: pin for run in suite.pinned_runs if (pin := suite.pins[run.name]).outdated}:
        raise UserError(f"The new methods can't be checked. {why_outdated(suite, outdated)}")
    claims = {_method_and_run(entry): entry for entry in submitted}
    labels = sorted({label for label, _ in claims})
    jobs = [Job(run, pinned_examples(suite.pins[run.name], bare_plan(suite, run)), labels) for run in suite.pinned_runs]
    jobs += [
        Job(run, pinned_examples(suite.pins[name], bare_plan(suite, run)), list(small), is_small=True)
        for run, name, small in _by_sample(suite, submitted)
        if name != run.name
    ]
    checks, by_job = run_isolated(suite, [code], jobs, is_review=True)
    yield from map(markdown_text, checks or [f"No new file in {METHODS}/ has a method."])
    results = [result for own in by_job for result in own]
    for result in results:
        label, run = _method_and_run(result)
        require_fit(suite, result, Path(label))
        if claimed := claims.get((label, run)):
            require_alike(claimed, result.records)
            tolerance = DRAWN_COST_SHARE * _tokens(result) if draws_tokens(result) else 0
            is_same_pass = claimed.summary.input_tokens == result.summary.input_tokens
            if abs(_tokens(claimed) - _tokens(result)) > tolerance or not is_same_pass:
                raise UserError(
                    f"{label} on {run} costs {_tokens(result):,} tokens, or {result.summary.passes:.1f} passes, and "
                    "not what it says. Run it again."
                )
            yield markdown_text(f"{label} repeats its submitted result on {run}.")
        elif label in labels:
            raise UserError(f"{label} supports {run}, and was not submitted for it. Submit every run.")
    yield from check_carry_over(suite, results, board, code)
    return results


def _of_suite(results: Iterable[Result], name: str) -> list[Result]:
    return [result for result in results if _suite_of(result) == name]


def _method_and_run(result: Result) -> tuple[str, str]:
    return result.summary.method, run_name(result.summary)


def _suite_of(result: Result) -> str:
    return result.summary.submission.suite if result.summary.submission else ""


def _tokens(result: Result) -> int:
    return result.summary.cost.tokens if result.summary.cost else -1


def _standing(everything: Sequence[Result], new: Sequence[Result]) -> Iterator[str]:
    """Yield the rank of each new result, and the ranking that it is in."""
    places = set(map(_method_and_run, new))
    for board in make_boards(everything):
        ranking = deciding_ranking(board)
        if entries := [entry for entry in ranking.entries if _method_and_run(ranking.results[entry.method]) in places]:
            yield f"## {markdown_text(board.title)}"
            for entry in entries:
                rank = band(entry.rank, entry.worst_rank).text
                yield f"**{markdown_text(entry.method)}** has rank {rank} of {len(ranking.entries)}."
            yield markdown_table(tables.details(replace(board, rankings=[ranking])))


# Repeating submitted results from an empty cache, and refusing those that come out otherwise

# Another processor rounds otherwise, which now and then swaps two units or two of an editor's words.
SCORE_TOLERANCE = 0.02
FEWEST_FOR_COST = 5  # repeated examples. Fewer say too little about the cost of all
# Scores that are ranks change by 1 when two nearly tied units swap. So this share of the examples may differ.
REORDERED_SHARE = 0.02
# Beyond what one example accounts for, all differences may favour the method by these shares: of the levels' range,
# which makes a quarter of a point of mask %, or of its drop.
FLIP_SHARE, DROP_SHARE = 1 / 160, 0.005
Problem = tuple[int, str] | None


def repeat(
    suite: Suite, results: Sequence[Result], count: int, include_paths: Sequence[Path]
) -> Iterator[tuple[Result, int]]:
    """Yield each result that could be repeated, with how many examples were. One that differs is refused."""
    for run, name, claims in _by_sample(suite, results):
        if changes := (pin := suite.pins[name]).outdated:
            note(f"{', '.join(claims)} on {run.name} can't be repeated: cfbench has changed {' and '.join(changes)}.")
            continue
        repeated = {one.summary.method: one for one in _run_again(suite, run, pin, list(claims), count, include_paths)}
        for label, claimed in claims.items():
            if not (again := repeated.get(label)):
                checked = repeat_edits(suite, claimed, count, include_paths)
                edits = f" The edits that follow from its scores repeat on {checked} examples." if checked else ""
                note(f"{label} on {run.name} can't be repeated without its code. Give --include-path.{edits}")
            elif _is_outdated(claimed):
                note(f"{label} on {run.name} can't be repeated: it ran with an earlier version of the method.")
            elif _models_of(again) != _models_of(claimed):
                note(f"{label} on {run.name} can't be repeated: it ran with other weights than are here.")
            else:
                require_alike(claimed, again.records)
                _require_likely_cost(claimed, again)
                yield claimed, again.summary.n


def repeat_edits(suite: Suite, claimed: Result, count: int | None = None, include_paths: Sequence[Path] = ()) -> int:
    """Make and judge a result's edits again from its stored scores, which needs none of its code.

    Returns the number of examples, or 0 if it ran with other weights or versions than are here. A result that differs
    is refused.
    """
    if not (again := _replayed(suite, claimed, suite.seed, count, include_paths)):
        return 0
    require_alike(claimed, again.records)
    summary = claimed.summary
    if not count and summary.cost and summary.input_tokens != again.summary.input_tokens:
        raise UserError(f"{summary.method} on {summary.task} has wrong or no input_tokens. Run it again.")
    return again.summary.n


def _replayed(
    suite: Suite, claimed: Result, seed: int, count: int | None = None, include_paths: Sequence[Path] = ()
) -> Result | None:
    """Return the result of its stored scores under the edits of this seed, unless its weights or versions differ."""
    from cfbench.leaderboard.isolation import replaying_result

    run = suite.run_of(claimed.summary)
    assert run is not None
    if (pin := suite.pins[suite.pin_name_of(claimed.summary)]).outdated:
        return None
    plan = bare_plan(suite, run, include_paths)
    changed = replace(plan, methods=[replaying_result(claimed)], settings=replace(plan.settings, seed=seed))
    (again,) = run_afresh(changed, pinned_examples(pin, plan, count))
    return again if _models_of(again) == _models_of(claimed) else None


def _by_sample(suite: Suite, results: Sequence[Result]) -> Iterator[tuple[SuiteRun, str, dict[str, Result]]]:
    """Yield each run with each of its pins' names, and that sample's results by method."""
    for run in suite.runs:
        by_pin = defaultdict[str, dict[str, Result]](dict)
        for result in (one for one in results if run_name(one.summary) == run.name):
            by_pin[suite.pin_name_of(result.summary)][result.summary.method] = result
        yield from ((run, *named) for named in by_pin.items())


def _run_again(
    suite: Suite, run: SuiteRun, pin: Pin, labels: list[str], count: int, include_paths: Sequence[Path]
) -> list[Result]:
    if any(map(method_files, include_paths)):
        from cfbench.leaderboard.isolation import run_isolated

        plan = bare_plan(suite, run, include_paths)
        return run_isolated(suite, include_paths, [Job(run, pinned_examples(pin, plan, count), labels)])[1][0]
    built_in = find_methods()
    if not (labels := [label for label in labels if label.partition(":")[0] in built_in]):
        return []
    plan = plan_of(suite, run, Settings(methods=labels, include_paths=include_paths))
    return run_afresh(plan, pinned_examples(pin, plan, count))


def _require_likely_cost(claimed: Result, again: Result) -> None:
    """Only the total cost is stored, so that of the repeated examples is scaled up by the number of units."""
    said, found = claimed.summary.cost, again.summary.cost
    if said and found and again.summary.n >= min(FEWEST_FOR_COST, claimed.summary.n):
        all_units, units = (sum(len(record.units) for record in one.records) for one in (claimed, again))
        if said.tokens < (expected := found.tokens * all_units / units) / 2:
            raise UserError(
                f"{claimed.summary.method} on {claimed.summary.task} says that it costs {said.tokens:,} tokens, and "
                f"it takes about {expected:,.0f}. Run it again."
            )


def _is_outdated(result: Result) -> bool:
    """Whether it is of a built-in method whose version has been raised since."""
    identity = result.summary.method_identity
    method = find_methods().get(identity.get("name", ""))
    return bool(method and method.is_built_in and identity.get("version") != (method.version or 1))


def _models_of(result: Result) -> tuple[object, ...]:
    return result.summary.setup.model, result.summary.strategies


def draws_tokens(result: Result) -> bool:
    """From a generator. Rounding changes a rare draw, and with it that example's scores and cost."""
    return bool(result.summary.cost and result.summary.cost.generator_tokens)


def require_alike(result: Result, again: Sequence[Record]) -> None:
    name = f"{result.summary.method} on {result.summary.task}"
    claimed = {record.id: record for record in result.records}
    excused = int((DIFFERING_SHARE if draws_tokens(result) else REORDERED_SHARE) * len(again))
    ids = {example_id(record.id) for record in again}
    if odd := {id_ for id_ in claimed if example_id(id_) in ids} ^ {record.id for record in again}:
        raise UserError(f"{name} doesn't repeat: the example {example_id(min(odd))} gets another answer. Run it again.")
    for record in again:
        said = claimed[record.id]
        theirs, ours = np.array(said.scores or []), np.array(record.scores or [])
        if (said.textless[:2], said.units) != (record.textless[:2], record.units):
            raise UserError(f"{name} doesn't repeat: the example {record.id} gets another prediction. Run it again.")
        tolerance = SCORE_TOLERANCE * np.abs(ours).max(initial=0)
        if theirs.shape != ours.shape or not np.allclose(theirs, ours, 0, tolerance):
            if not excused:
                raise UserError(f"{name} doesn't repeat: the example {record.id} gets other scores. Run it again.")
            excused -= 1
    by_drop = (result.summary.submission or result.summary).metric == "drop"
    for strategy in result.summary.results:
        told, levels = [claimed[one.id] for one in again], result.summary.setup.selection
        if problem := (_other_drops if by_drop else _other_flips)(told, again, strategy, levels):
            differing, example = problem
            raise UserError(
                f"{name} doesn't repeat on {differing} of {len(by_example(again))} examples under {strategy}: "
                f"{example}. Run it again."
            )


# These two return nothing if the differences can be due to rounding, and otherwise their number and an example of them.


def _other_flips(claimed: Sequence[Record], again: Sequence[Record], strategy: str, levels: Levels) -> Problem:
    told, found = ([one.strategies[strategy].flipped_at for one in records] for records in (claimed, again))
    differing = [i for i in range(len(again)) if told[i] != found[i]]
    gained = (counted_levels(found, levels) - counted_levels(told, levels)).sum()
    allowed = (levels.values[-1] - levels.values[0]) * (1 + FLIP_SHARE * len(again))
    if len(differing) <= DIFFERING_SHARE * len(again) and gained <= allowed:
        return None
    first = differing[0]
    return len(differing), f"{again[first].id} flips at {found[first]}, not at {told[first]}"


def _other_drops(claimed: Sequence[Record], again: Sequence[Record], strategy: str, levels: Levels) -> Problem:
    told, found = (margin_drops(records, strategy, levels) for records in (claimed, again))
    again = in_id_order(again)
    sizes = np.abs(example_means(again, [record.margin for record in again])) + np.abs(found)
    ids = sorted({example_id(record.id) for record in again})
    gains = told - found
    differing = np.flatnonzero(~(np.abs(gains) <= DROP_TOLERANCE * (1 + sizes)))
    allowed = sizes.max() + DROP_SHARE * np.abs(found).sum()
    if not len(differing) or (len(differing) <= DIFFERING_SHARE * len(ids) and gains.sum() <= allowed):
        return None
    worst = differing[np.abs(gains[differing]).argmax()]
    return len(differing), f"{ids[worst]} has a drop of {found[worst]:.3g}, not {told[worst]:.3g}"


# Checking that an entry's score carries over to edits that it could not have known.
# A suite's seed is public, so a method can try the very replacements that it will be scored with. An honest method has
# the same expected score under any seed.

EDITS_ALPHA = 0.001  # the chance that an honest entry is refused


def check_new_edits(suite: Suite, entries: Sequence[Result]) -> Iterator[str]:
    """Score the entries' attributions under a new draw of `neutral`. Refuse a method whose score falls."""
    if suite.strategies[0] != NEUTRAL:
        return
    seed, run_counts = random.randrange(10**6, 10**9), Counter(one.summary.method for one in entries)
    for entry in entries:
        label, run = _method_and_run(entry)
        if not (again := _replayed(suite, entry, seed)):
            reason = "it ran with other weights or versions than are here"
            yield markdown_text(f"{label} on {run} can't be scored under new edits: {reason}.")
            continue
        on_board, afresh = (one.losses(NEUTRAL, suite.metric) for one in (entry, again))
        sign = -1 if suite.metric == "drop" else 1
        said = (
            f"{label} on {run} scores {sign * on_board.mean():.3g} under the suite's edits, and "
            f"{sign * afresh.mean():.3g} under new ones (seed {seed})."
        )
        if (p_value := run_counts[label] * fall_p_value(on_board, afresh)) < EDITS_ALPHA:
            raise UserError(
                f"{said} Its score does not carry over (p = {p_value:.2g}). "
                "A method must not use the suite's replacements."
            )
        yield markdown_text(said)


def fall_p_value(on_board: np.ndarray, afresh: np.ndarray) -> float:
    """Test whether the same examples have higher losses under the new edits, by a one-sided paired t test."""
    from scipy.stats import ttest_rel

    if len(afresh) < 2 or np.allclose(on_board, afresh, rtol=DROP_TOLERANCE, atol=DROP_TOLERANCE):
        return 1
    return float(ttest_rel(afresh, on_board, alternative="greater").pvalue)


# Checking that an entry's gain carries over to examples and to a twin that its author could not have known.
# A suite's examples and twins are public, so a method can be fitted to them, on purpose or by tuning on them.

MOST_EXAMPLES = 200
ALPHA = 0.01
# In standard deviations. Two twins differ a little in which method suits them, so a smaller fall proves nothing.
SMALLEST_FALL = 0.1
COST_FACTOR = 2  # a method may cost this many times as much on the new examples
FLAG, ADVICE = "**Flagged:**", "Read the code before merging."


class Outcome(NamedTuple):
    on_board: float  # the entry's mean lead over the leader, in standard deviations
    afresh: float
    p_value: float

    @property
    def has_fallen(self) -> bool:
        return self.p_value < ALPHA and self.on_board - self.afresh > SMALLEST_FALL


def compared(on_board: np.ndarray, afresh: np.ndarray, run_count: int = 1) -> Outcome:
    """Test whether the leads on the board are larger, by Welch's one-sided test.

    The run was picked as the best of `run_count`, so the p-value gets Bonferroni's correction.
    """
    from scipy.stats import ttest_ind_from_stats

    means = float(on_board.mean()), float(afresh.mean())
    if min(len(on_board), len(afresh)) < 2 or not (on_board.std() or afresh.std()):
        return Outcome(*means, 1)
    first, second = ((leads.mean(), leads.std(ddof=1), len(leads)) for leads in (on_board, afresh))
    p_value = float(ttest_ind_from_stats(*first, *second, equal_var=False, alternative="greater").pvalue)
    return Outcome(*means, min(1, run_count * p_value))


def leads(suite: Suite, entry: Result, rival: Result) -> np.ndarray:
    """Return the entry's lead on each example that both have, in standard deviations of the two methods' scores."""
    _, ours, theirs = np.intersect1d(entry.ids, rival.ids, return_indices=True)
    own, other = (result.losses(suite.strategies[0], suite.metric) for result in (entry, rival))
    table = np.array([own[ours], other[theirs]], float)
    table = table[:, ~np.isnan(table).any(0)]
    return np.asarray((table[1] - table[0]) / (table.std() or 1))


def check_carry_over(suite: Suite, entries: Sequence[Result], board: Sequence[Result], code: Path) -> Iterator[str]:
    """Yield a sentence in Markdown for each check of each entry. `entries` are their results on the suite's runs."""
    from cfbench.leaderboard.isolation import run_isolated

    for label in dict.fromkeys(one.summary.method for one in entries):
        own = {run_name(one.summary): one for one in entries if one.summary.method == label}
        if not (rival := _rival(suite, board, own.keys())):
            yield markdown_text(f"The board has no method with code to run beside {label} on new examples.")
            continue
        theirs = {run_name(one.summary): one for one in board if one.summary.method == rival}
        on_board = {name: leads(suite, own[name], theirs[name]) for name in own if name in theirs}
        # A method that was fitted to only some runs is caught where it gains most.
        runs = sorted((run for run in suite.runs if run.name in on_board), key=lambda run: -on_board[run.name].mean())
        if not (jobs := next(filter(None, (_jobs(suite, run, own[run.name], rival) for run in runs)), None)):
            yield markdown_text(f"The suite's tasks have no other examples on which to check {label}.")
            continue
        for job, (new, other) in zip(jobs, run_isolated(suite, [code], jobs)[1], strict=True):
            known = job.run.name if job.run.name in on_board else jobs[0].run.name
            outcome = compared(on_board[known], leads(suite, new, other), len(runs))
            yield verdict(job, own[known], new, outcome)


def verdict(job: Job, entry: Result, afresh: Result, outcome: Outcome) -> str:
    """Compare an entry's result on the board with its result in the job, in Markdown."""
    known, costs = run_name(entry.summary), [one.summary.mean_tokens or 0 for one in (entry, afresh)]
    twin = f" and a new twin (seed {job.twin_seed})" if job.twin_seed else ""
    sentence = markdown_text(
        f"The lead of {job.labels[0]} over {job.beside[0]} is {outcome.on_board:+.2f} standard deviations on the "
        f"board's {known}, and {outcome.afresh:+.2f} with {afresh.summary.n} new examples{twin}. An example costs "
        f"{costs[0]:,.0f} and {costs[1]:,.0f} tokens."
    )
    # The gaps between honest methods are also wider on a twin. So if a new twin is compared with the unaltered model,
    # the method is flagged only if it was ahead and is now behind.
    if outcome.has_fallen and (known == job.run.name or outcome.on_board >= 0 > outcome.afresh):
        return f"{FLAG} {sentence} Its score does not carry over (p = {outcome.p_value:.2g}). {ADVICE}"
    if costs[1] > COST_FACTOR * costs[0]:
        return f"{FLAG} {sentence} Its cost does not carry over. {ADVICE}"
    return sentence


def _rival(suite: Suite, board: Sequence[Result], runs: Collection[str]) -> str | None:
    """Return the suite's leader among the methods that have code here, and a result on one of these runs."""
    known = find_methods()
    able = {one.summary.method for one in board if run_name(one.summary) in runs and one.summary.cost}
    standings = group_of(make_boards(board), suite).standings if board else []
    first = leader([one for one in standings if one.method in able and one.method.partition(":")[0] in known])
    return first.method if first else None


def _jobs(suite: Suite, run: SuiteRun, entry: Result, rival: str) -> list[Job]:
    """Draw examples from outside the suite's sample, for the run's predictor and, if it can have one, a new twin."""
    label, plan, pinned = entry.summary.method, bare_plan(suite, run), set(suite.pins[run.name].ids)
    others = [one for one in plan.test_split().examples if one.id not in pinned and not one.turn]
    if not (examples := random.sample(others, min(len(others), entry.summary.n, MOST_EXAMPLES))):
        return []
    jobs = [Job(run, examples, [label], beside=[rival])]
    task, has_weights = plan.task, "weights" in suite.pins[run.name].setup.predictor
    if task.labels and task.training_split and has_weights and not task.shortcut:
        twin_run = run if task.twin else run.model_copy(update={"task": f"{run.task}+{TWIN}"})
        jobs.append(Job(twin_run, examples, [label], beside=[rival], twin_seed=random.randrange(1, 10**6)))
    return jobs
