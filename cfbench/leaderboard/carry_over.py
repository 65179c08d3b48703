"""Checking that an entry's gain carries over to examples and to a twin that its author could not have known.

A suite's examples and twins are public, so a method can be fitted to them, on purpose or by tuning on them.
"""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cfbench.attribution.registry import find_methods
from cfbench.config.settings import Settings
from cfbench.config.task import TWIN
from cfbench.leaderboard.contents import group_of
from cfbench.leaderboard.head_to_head import leader
from cfbench.leaderboard.isolation import Job, run_isolated
from cfbench.leaderboard.running import plan_of
from cfbench.leaderboard.suites import Suite, SuiteRun, run_name
from cfbench.reports.markdown import markdown_text
from cfbench.results.boards import make_boards
from cfbench.results.schema import BASELINE, Result

MOST_EXAMPLES = 200
ALPHA = 0.01
# In standard deviations. Two twins differ a little in which method suits them, so a smaller fall proves nothing.
SMALLEST_FALL = 0.1
FLAG = "**Flagged:**"


class Outcome(NamedTuple):
    on_board: float  # the entry's mean lead over the leader, in standard deviations
    afresh: float
    p_value: float

    @property
    def is_flagged(self) -> bool:
        return self.p_value < ALPHA and self.on_board - self.afresh > SMALLEST_FALL


def compared(on_board: np.ndarray, afresh: np.ndarray) -> Outcome:
    """Test whether the leads on the board are larger, by Welch's one-sided test."""
    from scipy.stats import ttest_ind_from_stats

    means = float(on_board.mean()), float(afresh.mean())
    if min(len(on_board), len(afresh)) < 2 or not (on_board.std() or afresh.std()):
        return Outcome(*means, 1)
    first, second = ((leads.mean(), leads.std(ddof=1), len(leads)) for leads in (on_board, afresh))
    return Outcome(*means, float(ttest_ind_from_stats(*first, *second, equal_var=False, alternative="greater").pvalue))


def leads(suite: Suite, entry: Result, rival: Result) -> np.ndarray:
    """Return the entry's lead on each example that both have, in standard deviations of the two methods' scores."""
    _, ours, theirs = np.intersect1d(entry.ids, rival.ids, return_indices=True)
    own, other = (result.losses(suite.strategies[0], suite.metric) for result in (entry, rival))
    table = np.array([own[ours], other[theirs]], float)
    table = table[:, ~np.isnan(table).any(0)]
    return np.asarray((table[1] - table[0]) / (table.std() or 1))


def check_carry_over(suite: Suite, entries: Sequence[Result], board: Sequence[Result], code: Path) -> Iterator[str]:
    """Yield a sentence in Markdown for each check of each entry. `entries` are their results on the suite's runs."""
    results = {(one.summary.method, run_name(one.summary)): one for one in (*board, *entries)}
    for label in dict.fromkeys(one.summary.method for one in entries):
        run = next(run for run in suite.runs if (label, run.name) in results)
        if not (rival := _rival(suite, board, run)):
            yield markdown_text(f"The board has no method with code to run beside {label} on new examples.")
            continue
        if not (jobs := _jobs(suite, run, label, rival)):
            yield markdown_text(f"{run.name} has no examples outside the suite on which to check {label}.")
            continue
        for job, (own, other) in zip(jobs, run_isolated(suite, [code], jobs)[1], strict=True):
            known = job.run.name if {(label, job.run.name), (rival, job.run.name)} <= results.keys() else run.name
            outcome = compared(leads(suite, results[label, known], results[rival, known]), leads(suite, own, other))
            twin = f" and a new twin (seed {job.twin_seed})" if job.twin_seed else ""
            sentence = markdown_text(
                f"{label} leads {rival} by {outcome.on_board:+.2f} standard deviations on the board's {known}, and by "
                f"{outcome.afresh:+.2f} with {own.summary.n} new examples{twin}."
            )
            verdict = f" That gain does not carry over (p = {outcome.p_value:.2g}). Read the code before merging."
            yield f"{FLAG} {sentence}{verdict}" if outcome.is_flagged else sentence


def _rival(suite: Suite, board: Sequence[Result], run: SuiteRun) -> str | None:
    """Return the suite's leader among the methods that have code here, and a result on this run."""
    known = find_methods()
    able = {one.summary.method for one in board if run_name(one.summary) == run.name and one.summary.cost}
    standings = group_of(make_boards(board), suite.suite).standings if board else []
    first = leader([one for one in standings if one.method in able and one.method.partition(":")[0] in known])
    return first.method if first else None


def _jobs(suite: Suite, run: SuiteRun, label: str, rival: str) -> list[Job]:
    """Draw examples from outside the suite's sample, for the run's predictor and, if it can have one, a new twin."""
    plan, pinned = plan_of(suite, run, Settings(methods=[BASELINE])), set(suite.pins[run.name].ids)
    others = [one for one in plan.test_split().examples if one.id not in pinned and not one.turn]
    if not (examples := random.sample(others, min(len(others), len(pinned), MOST_EXAMPLES))):
        return []
    jobs = [Job(run, examples, [label], beside=[rival])]
    task, has_weights = plan.task, "weights" in suite.pins[run.name].setup.predictor
    if task.labels and task.training_split and has_weights and not task.shortcut:
        twin_run = run if task.twin else run.model_copy(update={"task": f"{run.task}+{TWIN}"})
        jobs.append(Job(twin_run, examples, [label], beside=[rival], twin_seed=random.randrange(1, 10**6)))
    return jobs
