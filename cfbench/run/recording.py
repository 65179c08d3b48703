"""The pipeline's last stage: turning a run's searches into results, with a record of where they came from."""

import os
import pickle
import platform
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, Self

import numpy as np

from cfbench import __version__
from cfbench.attribution.choosing import LEXICON, ChosenMethod
from cfbench.attribution.running import Attribution
from cfbench.core.digests import digest
from cfbench.core.files import cache_dir
from cfbench.core.text import example_id
from cfbench.data.examples import examples_digest
from cfbench.measures.lds import lds_masks
from cfbench.predictors.predictions import Prediction
from cfbench.predictors.twins import Changes, visible_and_muted
from cfbench.results.files import LazyResult, save_result, summary_path
from cfbench.results.schema import (
    ERASE,
    ORACLE,
    About,
    Cost,
    Deletions,
    Result,
    RuleCheck,
    Search,
    Setup,
    Summary,
    Trajectory,
    TwinUnits,
)
from cfbench.results.scores import summary_figures
from cfbench.run.greedy import BOUNDS
from cfbench.run.records import notice_of, prediction_record
from cfbench.run.runner import Run
from cfbench.run.search import ALL_METHODS, NO_CONTROL, Selection, Trial

LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "datasets", "numpy", "scikit-learn", "icu4py", "sentencex")
BYTES_IN_MEMORY = 2**25  # of a run's searches; more go to a temporary file


class SearchStore:
    """The searches of a run, read back one method at a time.

    With their edited texts, the steps of all methods can be larger than memory, so they are kept pickled.
    """

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(BYTES_IN_MEMORY, dir=str(cache_dir()))  # noqa: SIM115 (closed by __exit__)
        self.clear()

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self._offsets: defaultdict[str, list[int]] = defaultdict(list)  # by method
        self.greedy: dict[tuple[str, str, str], Any] = {}  # by kind of search, strategy and example
        self.deletions: dict[str, Deletions] = {}  # by example, for the linear datamodeling score
        self.steps: Counter[str] = Counter()  # by strategy
        self.step_seconds: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, trials: Sequence[Trial], trajectories: Sequence[Trajectory]) -> None:
        by_method = defaultdict(list)
        self._file.seek(0, os.SEEK_END)  # some may have been read since the last call
        for trial, trajectory in zip(trials, trajectories, strict=True):
            self.steps[trial.strategy] += len(trajectory.steps)
            by_method[trial.method].append((trial.prediction.example.id, trial.strategy, trial.control, trajectory))
        for method, entries in by_method.items():
            self._offsets[method].append(self._file.tell())
            pickle.dump(entries, self._file)

    def of_method(self, method: str) -> dict[str, dict[str, Search]]:
        """Return the method's searches by example and strategy, with the controls that all methods share."""
        trajectories: defaultdict[tuple[str, str], dict[str, Trajectory]] = defaultdict(dict)
        for offset in (*self._offsets[method], *self._offsets[ALL_METHODS]):
            self._file.seek(offset)
            for example, strategy, control, trajectory in pickle.load(self._file):
                trajectories[example, strategy][control] = trajectory
        searches: defaultdict[str, dict[str, Search]] = defaultdict(dict)
        for (example, strategy), controls in trajectories.items():
            main = controls.pop(NO_CONTROL)
            if (ORACLE, strategy, example) in self.greedy:
                controls[ORACLE] = self.greedy[ORACLE, strategy, example]
            bounds = self.greedy.get((BOUNDS, strategy, example))
            searches[example][strategy] = Search(**dict(main), controls=controls, bounds=bounds)
        return searches


def make_result(
    run: Run,
    method: ChosenMethod,
    predictions: Sequence[Prediction],
    attributions: Mapping[str, Attribution],
    store: SearchStore,
    excluded: Counter[str],
    rule: RuleCheck | None,
    available: int | None,
) -> Result:
    """Make one method's records, and the summary that follows from them.

    `attributions` are by example. `available` counts the examples that a larger sample could have.
    """
    plan, declared, searches = run.plan, method.method, store.of_method(method.label)
    wants_likelihoods = plan.measures_ood or (plan.settings.fitness and plan.has_steering_editor)
    nlls: Sequence[float | None] = [None] * len(predictions)
    if wants_likelihoods and run.models.has_likelihoods:
        nlls = run.unedited_likelihoods(predictions)
    in_order = [attributions[prediction.example.id] for prediction in predictions]
    records = [prediction_record(prediction) for prediction in predictions]
    setup = setup_of(run, predictions)
    for record, prediction, attribution, nll in zip(records, predictions, in_order, nlls, strict=True):
        record.scores, record.error, record.strategies = attribution.scores, attribution.error, searches[record.id]
        record.nll, record.twin, record.lds = nll, _twin_units(run, prediction), store.deletions.get(record.id)
    strategies = list(records[0].strategies)
    summary = Summary(
        task=plan.task.task,
        method=method.label,
        **summary_figures(records, setup),
        ood_model=run.models.ood_identity if any(nll is not None for nll in nlls) else None,
        excluded=excluded,
        truncated=len({example_id(one.example.id) for one in predictions if one.is_truncated}),
        cost=None if method.file else total_cost(in_order),
        fit_cost=state.cost if (state := run.models.state_of(method)) else None,
        input_tokens=sum({example_id(one.example.id): one.encoded.size for one in predictions}.values()),
        about=About(
            description=declared.summary, citation=declared.citation, notice=notice_of(method), blind=declared.blind
        ),
        replacements=sorted({name for attribution in in_order for name in attribution.replacements}),
        shortcut=rule,
        metric="drop" if plan.settings.metric == "drop" else "mask_percent",
        by_flips=[strategy for strategy in strategies if strategy in plan.by_flips],
        step_seconds=store.step_seconds,
        setup=setup,
        method_identity=run.models.method_identity(method),
        strategies={label: run.models.strategy_identity(label) for label in strategies},
        config={
            "task": plan.task.model_dump(mode="json"),
            "profile": plan.profile.model_dump(mode="json"),
            "predictor": plan.predictor.model_dump(mode="json"),
            "calibration_offsets": run.models.predictor["offsets"],
            "limit": plan.limit,
            "available": available,
            "all_levels": all(plan.wants_all_levels(method, strategy) for strategy in strategies),
            "batch_size": plan.settings.batch_size or "auto",
        },
        environment=environment(run),
    )
    if plan.settings.recommends:
        in_memory = [*plan.settings.in_memory, *["method"] * declared.in_memory]
        summary.config["options"] = plan.settings.repeating_options() | ({"in_memory": in_memory} if in_memory else {})
    return Result(summary, records)


def write_results(results: Iterable[Result], output: Path) -> list[Result]:
    """Write each result, and return them without their records, so that only one is whole in memory."""
    saved = (save_result(output, result) for result in results)
    return [LazyResult(summary_path(output, result.summary), result) for result in saved]


def _twin_units(run: Run, prediction: Prediction) -> TwinUnits | None:
    if not run.plan.task.twin:
        return None
    visible, muted = visible_and_muted(prediction, run.models[LEXICON], Changes(*run.models.predictor["twin"]))
    return TwinUnits(visible=visible, muted=muted)


def lds_selections(prediction: Prediction, seed: int, count: int) -> list[Selection]:
    """List the deletions behind an example's linear datamodeling score."""
    masks = lds_masks(seed, prediction.example.id, len(prediction.encoded.units), count)
    return [Selection(prediction, tuple(np.flatnonzero(~keep).tolist()), ERASE) for keep in masks]


def total_cost(attributions: Sequence[Attribution]) -> Cost:
    return Cost(
        forward_tokens=sum(one.forward_tokens for one in attributions),
        backward_tokens=sum(one.backward_tokens for one in attributions),
        generator_tokens=sum(one.generator_tokens for one in attributions),
        seconds=sum(one.seconds for one in attributions),
    )


def setup_of(run: Run, predictions: Sequence[Prediction]) -> Setup:
    """Describe all that must be equal for two methods to share a ranking."""
    plan, predictor = run.plan, run.models.predictor["identity"]
    if not run.models.source.has_weights:
        # Rounded, so that a network behind a function may be batched differently in the next run.
        answers = sorted((one.example.id, one.target, round(one.probability, 3)) for one in predictions)
        predictor = predictor | {"answers": digest(answers)}
    return Setup(
        task_version=plan.task.metadata.version,
        labels=plan.task.labels,
        examples=examples_digest(prediction.example for prediction in predictions),
        unit=plan.settings.unit,
        seed=plan.settings.seed,
        method_seed=plan.method_seed,
        predictor=predictor,
        levels=plan.levels.values,
        top_k=plan.levels.are_counts,
        decision=plan.task.decision,
    )


def environment(run: Run) -> dict[str, Any]:
    versions = {"cfbench": __version__, "python": platform.python_version()}
    return {
        "versions": versions | {name: version(name) for name in LIBRARIES},
        "hardware": run.hardware.describe() | {"system": platform.system(), "processes": run.processes.size},
    }
