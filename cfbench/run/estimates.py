"""Saying, before any long work, what a run will do and how long it will take, and fitting it into a --budget.

An estimate reads the cache and stores no work. Without a budget, it has no say in what the pipeline computes.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from cfbench.attribution.choosing import ChosenMethod
from cfbench.core.console import duration, note, printable, size, stdout
from cfbench.core.errors import UserError
from cfbench.core.text import Example, example_id
from cfbench.models.files import model_config
from cfbench.predictors.interface import Predictor
from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import BASELINE, Trajectory
from cfbench.run import greedy
from cfbench.run.driver import first_predictions
from cfbench.run.pipeline import has_early_ranking
from cfbench.run.recording import lds_selections
from cfbench.run.resources import PREDICTOR, has_likelihoods_under, swaps_sentences
from cfbench.run.runner import Run
from cfbench.run.search import FITNESS_EXAMPLES, Attributions, checks_fitness, plan_trials, search_flips, trial_kinds
from cfbench.run.timing import CostModel, count_statements, expected_steps, is_absent, predictor_at_hand

LONG_RUN_SECONDS = 60  # from here on, a run begins with the time of each stage
HINT_SECONDS = 600  # and from here on, it names the quicker ways
SEARCHES_LOOKED_UP = 16  # examples. Before a real run, the searches of these stand for all; a dry run looks up all


class Stage(NamedTuple):
    name: str
    amount: str  # of work
    seconds: float | None  # if they can be known
    strategy: str | None = None  # if only that one needs it


@dataclass
class MissingWork:
    """What the cache lacks for a run. Examples go by their ids."""

    untrained: list[str]  # the models' labels
    sample: dict[str, Example] = field(default_factory=dict)
    unpredicted: list[str] = field(default_factory=list)
    unattributed: list[tuple[str, ChosenMethod]] = field(default_factory=list)
    # The expected number of steps by strategy and example, and of those among them that need a likelihood.
    steps: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    likelihoods: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    greedy: defaultdict[tuple[str, str], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    unreplaced: dict[str, list[str]] = field(default_factory=dict)  # by neutral strategy: examples without replacements
    masks: dict[str, int] = field(default_factory=dict)  # how many of --lds are not yet scored
    is_extrapolated: bool = False

    def add_steps(self, strategy: str, example: str, count: float, wants_nll: bool = False) -> None:
        for counts in (self.steps, self.likelihoods) if wants_nll else (self.steps,):
            if count:
                counts[strategy][example_id(example)] += count  # type: ignore[assignment]

    @property
    def is_empty(self) -> bool:
        return not any((self.untrained, self.unpredicted, self.unattributed, self.steps, self.greedy, self.masks))


def print_estimate(
    run: Run,
    examples: Sequence[Example],
    dry_run: bool = False,
    others: Sequence[Run] = (),
    quicker_ways: Sequence[str] = (),
) -> float:
    """Return the estimated seconds.

    `others` are all runs of a command that has several. A model that an earlier one trains is counted there.
    """
    missing = cache(lambda: find_missing_work(run, examples, dry_run))  # which only the leader calls
    # One of several runs would have to load its predictor again when its turn comes.
    is_timed = not dry_run and len(others) < 2 and run.processes.from_leader(lambda: not missing().is_empty)
    predictor = predictor_at_hand(run) if is_timed else None
    earlier = list(takewhile(lambda other: other.models is not run.models, others))
    return run.processes.from_leader(lambda: _estimate(run, missing(), predictor, dry_run, earlier, quicker_ways))


def _estimate(
    run: Run,
    missing: MissingWork,
    predictor: Predictor | None,
    dry_run: bool,
    after: Sequence[Run],
    quicker_ways: Sequence[str],
) -> float:
    task = run.plan.task.task
    say: Callable[[str], None] = (lambda line: stdout.print(printable(line), soft_wrap=True)) if dry_run else note
    if missing.is_empty:
        has = "seems to have" if missing.is_extrapolated else "has"
        say(f"Nothing is left to compute for {task}: the cache {has} it all.")
        return 0.0

    costs = CostModel(run, missing.sample, predictor)
    costs.traffic = Counter() if run.plan.predictor.server else None
    trained_earlier = {job.folder for other in after for job in other.models.training_jobs.values()}
    stages = _stages(run, missing, costs, trained_earlier)
    total = sum(stage.seconds or 0 for stage in stages)
    if truncated := sum(one.is_truncated for one in costs.sizes.values()):
        say(f"Truncation: {truncated} of {len(costs.sizes)} texts are cut to {costs.window} tokens.")
    device, processes = run.hardware.device, run.processes.size
    where = f"{processes} processes on {device.type}" if processes > 1 else str(device)
    if costs.traffic is None:
        say(f"Estimate for {task}: about {duration(total)} ({where}), with {run.plan.predictor_name}.")
    else:
        requests, tokens = (_rounded(costs.traffic[name]) for name in ("requests", "tokens"))
        say(
            f"Estimate for {task}: up to about {requests} requests with {tokens} tokens to {run.plan.predictor_name}. "
            f"Besides the server's time, it takes about {duration(total)} ({where})."
        )
    if dry_run or total >= LONG_RUN_SECONDS:
        name_width = max(len(stage.name) for stage in stages)
        amount_width = max(len(stage.amount) for stage in stages)
        for name, amount, seconds, _ in stages:
            time = "unknown" if seconds is None else duration(seconds) if seconds or not costs.traffic else ""
            say(f"  {name:<{name_width}}  {amount:>{amount_width}}  {time}")
    if untimed := dict.fromkeys(stage.name.rpartition(" ")[2] for stage in stages if stage.seconds is None):
        say(f"The time of {', '.join(untimed)} comes on top. To get an estimate of it, give @method its 'passes'.")
    if total >= LONG_RUN_SECONDS and run.plan.methods and has_early_ranking(run) and not costs.traffic:
        first = run.plan.strategy_groups[0]
        seconds_to_first = sum(stage.seconds or 0 for stage in stages if stage.strategy in (None, *first))
        say(f"The ranking under {', '.join(first)} comes first, after about {duration(seconds_to_first)}.")
    if total >= HINT_SECONDS and quicker_ways:
        say(f"Quicker: {'; or '.join(quicker_ways)}.")
    downloads = [f"{name} ({size(count * _stored_bytes(name))})" for name, count in costs.models() if is_absent(name)]
    if downloads or dry_run:
        say(f"Downloads, which add to that: {', '.join(downloads)}." if downloads else "Nothing to download.")
    return total


# What is left to do


def find_missing_work(run: Run, examples: Sequence[Example], exactly: bool) -> MissingWork:
    """Look the run's work up in the cache, which loads no model."""
    plan, models = run.plan, run.models
    missing = MissingWork([label for label in models.training_jobs if models.needs_training(label)])
    answers: list[tuple[Example, list[Prediction] | str | None]] = [(one, None) for one in examples[: plan.limit]]
    if examples and PREDICTOR not in missing.untrained:
        answers = list(first_predictions(run.reader, examples, plan.limit))
    missing.sample = {example.id: example for example, answer in answers if not isinstance(answer, str)}
    missing.unpredicted = [example.id for example, answer in answers if answer is None]
    missing.unattributed = [(id_, method) for id_ in missing.unpredicted for method in plan.methods]

    predictions = [one for _, answer in answers if isinstance(answer, list) for one in answer]
    attributions = _stored_attributions(run, predictions, missing)
    _add_unfinished_searches(run, predictions, attributions, missing, exactly)
    if plan.settings.lds:
        _add_unscored_masks(run, predictions, missing, exactly)

    for strategy, editor in plan.strategies.items():
        if editor and not editor.steers and not swaps_sentences(plan, strategy):
            stored = run.reader.replacements(strategy, predictions)
            missing.unreplaced[strategy] = missing.unpredicted + _lacking(predictions, stored)

    fitness_ids = set(list(missing.sample)[:FITNESS_EXAMPLES])
    for strategy in plan.strategies:
        for id_, method in missing.unattributed:
            for kind in trial_kinds(plan, method, strategy):
                steps = expected_steps(plan, strategy, len(plan.levels.values), kind.all_levels) * _distinct_share(run)
                missing.add_steps(strategy, id_, steps * count_statements(plan, missing.sample[id_]), kind.wants_nll)
        for id_ in missing.unpredicted:
            if id_ in fitness_ids and checks_fitness(plan, strategy):
                missing.add_steps(strategy, id_, 2)
            for search in greedy.greedy_searches(plan, strategy):
                missing.greedy[search, strategy][id_] += 1
    return missing


def _stored_attributions(run: Run, predictions: list[Prediction], missing: MissingWork) -> Attributions:
    attributions: Attributions = {}
    for method in run.plan.methods:
        # Until its generator is trained, an attribution has no key.
        wanted = [] if method.resource in missing.untrained else [(prediction, method) for prediction in predictions]
        pairs = zip(predictions, run.reader.attributions(wanted) if wanted else (), strict=False)
        stored = attributions[method.label] = {one.example.id: found for one, found in pairs if found is not None}
        missing.unattributed += [(id_, method) for id_ in _lacking(predictions, stored)]
    return attributions


def _lacking(predictions: Sequence[Prediction], stored: Container[str]) -> list[str]:
    return list(dict.fromkeys(example_id(one.example.id) for one in predictions if one.example.id not in stored))


def _add_unfinished_searches(
    run: Run, predictions: list[Prediction], attributions: Attributions, missing: MissingWork, exactly: bool
) -> None:
    """Follow searches through the cache as far as it goes. A stopped run lacks the last examples, so those count."""
    plan, reader = run.plan, run.reader
    stride = 1 if exactly else max(1, len(predictions) // SEARCHES_LOOKED_UP)
    missing.is_extrapolated = stride > 1
    for part in reader.in_parts(predictions[::-stride], len(plan.methods)):
        for strategy in plan.strategies:
            is_untrained = strategy in missing.untrained
            trials = plan_trials(plan, part, attributions, [strategy], predictions, run.models.has_likelihoods)
            trajectories = [Trajectory()] * len(trials) if is_untrained else search_flips(trials, reader.outcomes)
            for trial, done in zip(trials, trajectories, strict=True):
                if trial.ranking and (trial.all_levels or done.flipped_at is None):
                    left = len(trial.levels.values) - len({step.percent for step in done.steps})
                    steps = expected_steps(plan, strategy, left, trial.all_levels)
                    steps *= stride * _distinct_share(run)
                    missing.add_steps(strategy, trial.prediction.example.id, steps, trial.wants_nll)
            for search in greedy.greedy_searches(plan, strategy):
                answers = (
                    [None] * len(part)
                    if is_untrained
                    else greedy.run_searches(plan, search, strategy, part, reader.outcomes)
                )
                for prediction, answer in zip(part, answers, strict=True):
                    if answer is None:
                        missing.greedy[search, strategy][example_id(prediction.example.id)] += stride


def _add_unscored_masks(run: Run, predictions: list[Prediction], missing: MissingWork, exactly: bool) -> None:
    settings, stride = run.plan.settings, 1 if exactly else max(1, len(predictions) // SEARCHES_LOOKED_UP)
    missing.masks = dict.fromkeys(missing.unpredicted, settings.lds)
    for prediction in predictions[::-stride]:
        if unscored := run.reader.outcomes(lds_selections(prediction, settings.seed, settings.lds)).count(None):
            id_ = example_id(prediction.example.id)
            missing.masks[id_] = missing.masks.get(id_, 0) + stride * unscored


def _distinct_share(run: Run) -> float:
    """Methods often select the same units: seven of them need about three quarters of their steps."""
    return len(run.plan.methods) ** -0.15


# How long that takes


def _stages(run: Run, missing: MissingWork, costs: CostModel, trained_earlier: set[Path]) -> list[Stage]:
    """List the stages in the order in which they run."""
    plan, stages = run.plan, []
    for label in missing.untrained:
        if (job := run.models.training_jobs[label]).folder not in trained_earlier:
            steps, seconds = costs.training(label)
            amount = f"at most {steps:,} steps" if job.training.early_stopping else f"{steps:,} steps"
            name = f"train {label.lstrip(':') or 'the predictor'}"
            stages.append(Stage(name, amount, seconds, label if label in plan.strategies else None))
    if ids := missing.unpredicted:
        stages.append(Stage("predict", f"{len(ids):,} examples", costs.predicting(ids)))
    shares_gradient: set[str] = set()
    unfitted = _fitting_times(run, costs)
    for method in plan.methods:
        if ids := [id_ for id_, other in missing.unattributed if other is method]:
            if method.resource in unfitted:
                stages.append(Stage(f"fit {method.label}", "once", unfitted.pop(method.resource)))
            seconds_if_known = costs.attributing(method, ids, shares_gradient)
            stages.append(Stage(f"attribute with {method.label}", f"{len(ids):,} examples", seconds_if_known))
    for strategy, ids in missing.unreplaced.items():
        if ids:
            seconds = costs.replacing(strategy, ids)
            stages.append(Stage(f"find replacements for {strategy}", f"{len(ids):,} examples", seconds, strategy))
    for strategy, counts in missing.steps.items():
        stages.append(Stage(f"search with {strategy}", _about(counts), costs.searching(strategy, counts), strategy))
        if (measured := missing.likelihoods[strategy]) and has_likelihoods_under(plan, strategy):
            seconds = costs.likelihoods(measured)
            stages.append(Stage(f"likelihoods under {strategy}", _about(measured), seconds, strategy))
    for (search, strategy), counts in missing.greedy.items():
        tries = {
            id_: n * greedy.expected_tries(plan, search, strategy, costs.sizes[id_].units) for id_, n in counts.items()
        }
        name = f"search for the {search} under {strategy}"
        stages.append(Stage(name, _about(tries), costs.searching(strategy, tries), strategy))
    order = [None, *(strategy for group in plan.strategy_groups for strategy in group)]
    stages.sort(key=lambda stage: order.index(stage.strategy))
    if missing.masks:
        stages.append(Stage("score masks for the LDS", _about(missing.masks), costs.masking(missing.masks), "LDS"))
    return [Stage("load models", str(len(costs.models())), costs.loading()), *stages]  # those that the stages need


def _fitting_times(run: Run, costs: CostModel) -> dict[str | None, float | None]:
    """Return the seconds of each fit that the cache lacks, by the `resource` of the methods that share it."""
    states = ((method, run.models.state_of(method)) for method in run.plan.methods)
    return {
        method.resource: costs.fitting(method)
        for method, state in states
        if state and (run.models.needs_training(PREDICTOR) or not state.is_stored)
    }


def _about(steps: Mapping[str, float]) -> str:
    return f"about {_rounded(sum(steps.values()))} steps"


def _rounded(count: float) -> str:
    """Give two significant digits."""
    return f"{float(f'{count:.2g}'):,.0f}"


def _stored_bytes(name: str) -> int:
    config = model_config(name)
    return 2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4


# Fitting a run into a time: the methods are chosen by their estimates, and the sample size by the clock

# The order in which a budget takes the built-in methods: by their score for their cost, with dissimilar ones first.
# A user's own methods come before all of them.
PRIORITY = (
    *("cached-ablation", "attnlrp", "gradnorm2", "gim", "leave-in-out", "erasure", "contextcite", "grad-rollout"),
    *("decompx", "smoothgrad", "attention", "attribot", "flashtrace", "attntrace", "lime", "jsd", "tracllm", "at2"),
    *("kernelshap", "gradientshap", "gradnorm1", "ig", "sig", "deeplift", "rollout", "gradinp", "position"),
    *("ime", "lime-lm", "ime-elm", "ime-ilm", "shapley"),
)
AIMED_EXAMPLES = 60  # with fewer, hardly any two methods can be told apart
FEWEST_METHODS = 3  # including `random`. They are kept even if the sample must be smaller for it
FIRST_ROUND_SHARE = 0.15  # of the time. The first round is sized by the estimate alone
LATER_ROUND_SHARE = 0.85  # of the time that is left
GROWTH = 3  # a round at most multiplies the sample by this
MEASURED_EXAMPLES = 50


class TimeBudget:
    """`run` is the given run, narrowed to the methods that fit and to the sample size that is expected to."""

    def __init__(self, run: Run, deadline: float, runs: int, later: int, is_timed: bool) -> None:
        """The time until the deadline is shared by so many `runs`, of which some come `later` than this one.

        If the run `is_timed`, its predictor is loaded and tried.
        """
        plan, examples = run.plan, run.test_split.examples
        share = (deadline - time.monotonic()) / runs
        scored = [len(method.file.rows) for method in plan.methods if method.file]
        self._deadline, self._most = deadline - later * share, min(plan.limit, len(examples), *scored)

        predictor = predictor_at_hand(run) if is_timed else None
        measured = {example.id: example for example in examples[: min(self._most, MEASURED_EXAMPLES)]}
        fitted = run.processes.from_leader(lambda: self._fit(run, CostModel(run, measured, predictor), share))
        labels, self._estimate, self._first, expected = fitted
        self.run = run.narrowed(expected, [one for label in labels for one in plan.methods if one.label == label])
        if left_out := [method.label for method in plan.methods if method.label not in labels]:
            note(f"The budget leaves out: {', '.join(left_out)}.")
        note(f"It allows {', '.join(labels)}, on about {expected} examples.")

    def _fit(self, run: Run, costs: CostModel, share: float) -> tuple[list[str], float, int, int]:
        """Return the methods that fit, their seconds for an example, and the first and the last expected size."""
        untrained = filter(run.models.needs_training, run.models.training_jobs)
        an_example = {method.label: costs.an_example(method) for method in run.plan.methods}
        for_all_methods = costs.replacing_an_example()
        fixed = sum(costs.training(label)[1] for label in untrained) + costs.loading()
        if (seconds := share - fixed) <= 0:
            raise UserError(
                f"--budget leaves {duration(max(0, share))}, and loading and training the models takes about "
                f"{duration(fixed)}. Give more time, or a strategy that needs no training, such as neutral."
            )

        allowed = LATER_ROUND_SHARE * seconds / min(AIMED_EXAMPLES, self._most) - for_all_methods
        fits, aimed = _fitting_times(run, costs), min(AIMED_EXAMPLES, self._most)
        shares = {one.label: an_example[one.label] + (fits.get(one.resource) or 0) / aimed for one in run.plan.methods}
        chosen = fitting(run.plan.methods, shares, allowed)
        labels, to_fit = (
            [one.label for one in chosen],
            sum(fits.get(name) or 0 for name in {one.resource for one in chosen}),
        )
        if (seconds := seconds - to_fit) <= 0:
            raise UserError(
                f"--budget leaves {duration(share)}, and fitting the methods takes about {duration(to_fit)}. Give more "
                "time, or leave out those that are fitted."
            )
        estimate = for_all_methods + sum(an_example[label] for label in labels)
        first, last = (int(part * seconds / estimate) for part in (FIRST_ROUND_SHARE, LATER_ROUND_SHARE))
        return labels, estimate, max(2, first), max(2, min(self._most, last))

    def sizes(self) -> Iterator[int]:
        """Yield growing sample sizes while time is left. A larger sample holds the smaller one, so no work is lost."""
        done, size, an_example = 0, min(self._first, self._most), 0.0
        for state in filter(None, map(self.run.models.state_of, self.run.plan.methods)):
            self.run.models.train_missing([PREDICTOR])
            state.get()  # now, or its time would count as the first examples'
        while size > done:
            note(f"The first {size} examples")
            started = time.monotonic()
            yield size
            # Examples that the cache had say nothing about the next ones, and a few may all have been short.
            measured = (time.monotonic() - started) / (size - done)
            an_example = max(measured, self._estimate / 2, an_example / 2)
            affordable = int(LATER_ROUND_SHARE * (self._deadline - time.monotonic()) / an_example)
            more = affordable if affordable > size / 20 else 0
            done, size = size, self.run.processes.broadcast(min(self._most, GROWTH * size, size + more))


def fitting(methods: Sequence[ChosenMethod], costs: dict[str, float], allowed: float) -> list[ChosenMethod]:
    """Take methods by priority while their costs stay within `allowed`, but at least enough for a comparison."""

    references = {BASELINE, *(method.method.name for method in methods if method.method.blind)}

    def priority(method: ChosenMethod) -> int:
        name = method.method.name
        return -2 if name in references else PRIORITY.index(name) if name in PRIORITY else -1

    chosen: list[ChosenMethod] = []
    fewest = FEWEST_METHODS + len(references) - 1
    cheap = 2 * sorted(costs.values())[min(fewest, len(costs)) - 1]
    for method in sorted(methods, key=priority):
        is_needed = len(chosen) < fewest and costs[method.label] <= cheap
        if is_needed or sum(costs[one.label] for one in [*chosen, method]) <= allowed:
            chosen.append(method)
    return chosen
