"""Fitting a run into a time: the methods by their estimates, and the sample size by the clock."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cfbench.attribution.choosing import ChosenMethod
from cfbench.core.console import duration, note
from cfbench.core.errors import UserError
from cfbench.core.text import Example
from cfbench.results.schema import BASELINE
from cfbench.run.estimates import Timing, survey
from cfbench.run.pipeline import Run
from cfbench.run.starting import check_models

# The built-in methods by their promise for their cost, with unlike ones first. A user's own come before all.
PROMISE = (
    *("attnlrp", "gradnorm2", "gim", "erasure", "grad-rollout", "decompx", "smoothgrad", "attention", "lime"),
    *("kernelshap", "gradientshap", "gradnorm1", "ig", "sig", "deeplift", "rollout", "gradinp", "position"),
    *("ime", "lime-lm", "ime-elm", "ime-ilm", "shapley"),
)
AIMED_EXAMPLES = 60  # with fewer, hardly any two methods can be told apart
FEWEST_METHODS = 3  # with the baseline: they are kept even where the sample must be smaller for it
FIRST_ROUND = 0.15  # of the time, before the clock has anything to say
GROWTH = 3  # a round at most multiplies the sample by this
SPENT = 0.85  # of the time that is left, in any later round
MEASURED_EXAMPLES = 50


class TimeBudget:
    def __init__(self, run: Run, examples: Sequence[Example], deadline: float, runs: int, later: int) -> None:
        """Narrows the run to the methods that fit, and to the sample that should. Of the `runs`, some come `later`."""
        check_models(run.plan)
        scored = [len(method.file.rows) for method in run.plan.methods if method.file]
        share = (deadline - time.monotonic()) / runs
        self._deadline, self._most = deadline - later * share, min(run.plan.limit, len(examples), *scored)
        run.narrow(run.plan.methods, min(self._most, MEASURED_EXAMPLES))
        missing = survey(run, examples)
        missing = replace(missing, steps={label: {} for label in run.plan.strategies})  # any may get work later
        timing = Timing(run, missing)
        fixed = sum(line.seconds or 0 for line in timing.lines() if line.stage.startswith(("train", "load")))
        if (seconds := share - fixed) <= 0:
            raise UserError(
                f"--budget leaves {duration(max(0, share))}, and loading and training the models takes about "
                f"{duration(fixed)}. Give more time, or use the prompted editor, which needs no training."
            )
        costs = {method.label: timing.an_example(method) for method in run.plan.methods}
        chosen = fitting(run.plan.methods, costs, SPENT * seconds / min(AIMED_EXAMPLES, self._most))
        self._estimate = sum(costs[method.label] for method in chosen)
        self._first = max(2, int(FIRST_ROUND * seconds / self._estimate))
        if left_out := [method.label for method in run.plan.methods if method not in chosen]:
            note(f"The budget leaves out: {', '.join(left_out)}.")
        run.narrow(chosen, max(2, min(self._most, int(SPENT * seconds / self._estimate))))
        note(f"It allows {', '.join(method.label for method in chosen)}, on about {run.plan.limit} examples.")

    def rounds(self) -> Iterator[int]:
        """Growing sample sizes. A larger sample holds the smaller one, so no work is lost."""
        done, size, longest = 0, min(self._first, self._most), 0.0
        while size > done:
            started = time.monotonic()
            yield size
            # Examples that the cache had say nothing of the next ones, and a few may all have been short.
            measured = (time.monotonic() - started) / (size - done)
            longest = max(measured, self._estimate / 2, longest / 2)
            affordable = int(SPENT * (self._deadline - time.monotonic()) / longest)
            done, size = size, min(self._most, GROWTH * size, size + affordable * (affordable > size / 20))


def fitting(methods: Sequence[ChosenMethod], costs: dict[str, float], allowed: float) -> list[ChosenMethod]:
    """The most promising ones that together take no more than `allowed`, or else the fewest that make a comparison."""

    def promise(method: ChosenMethod) -> int:
        name = method.method.name
        return -2 if name == BASELINE else PROMISE.index(name) if name in PROMISE else -1

    chosen: list[ChosenMethod] = []
    cheap = 2 * sorted(costs.values())[min(FEWEST_METHODS, len(costs)) - 1]
    for method in sorted(methods, key=promise):
        is_needed = len(chosen) < FEWEST_METHODS and costs[method.label] <= cheap
        if is_needed or sum(costs[one.label] for one in [*chosen, method]) <= allowed:
            chosen.append(method)
    return chosen
