"""Distribution detection on a plan's task: a row for the reference, each method and each strategy."""

import hashlib
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cfbench.attribution.choosing import ChosenMethod
from cfbench.cache import keys
from cfbench.cache.work import Entry, Work
from cfbench.console import note, progress
from cfbench.data.examples import in_seeded_order, load_split
from cfbench.detection import features
from cfbench.detection.forest import Verdict, tell_apart
from cfbench.digests import keyed_rng
from cfbench.errors import UserError
from cfbench.evaluation import environment, setup_of
from cfbench.execution.starting import check_models, started
from cfbench.pipeline import Run
from cfbench.plan import Plan
from cfbench.predictors.predictions import Prediction
from cfbench.predictors.quality import report_quality
from cfbench.results.detection import REFERENCE, Detection, DetectionRow, Protocol, save_detection
from cfbench.text import Example

FEWEST_TEXTS = 20  # ten pairs, of which one validates and one tests


def detect_plans(plans: Sequence[Plan], protocol: Protocol, output: Path) -> Iterator[tuple[Detection, Path]]:
    """Each plan's result with its file, as it finishes. All plans are checked before the first begins."""
    with started(plans) as runs:
        waiting = [(run, _checked_examples(run)) for run in runs]
        runs.clear()
        while waiting:
            yield _detect(*waiting.pop(0), protocol, output)


def _checked_examples(run: Run) -> list[Example]:
    plan = run.plan
    examples = load_split(plan.task, plan.task.test_split, plan.settings.data_dir).examples
    _require_enough(plan, len(examples))
    check_models(plan)
    run.roster.check_training_data()
    return in_seeded_order(examples, plan.settings.seed)


def _require_enough(plan: Plan, texts: int) -> None:
    if texts < FEWEST_TEXTS:
        raise UserError(f"Detection needs {FEWEST_TEXTS} test texts, and '{plan.task.task}' has {texts}. Add more.")


def _detect(run: Run, examples: list[Example], protocol: Protocol, output: Path) -> tuple[Detection, Path]:
    plan = run.plan
    note(f"Task {plan.task.task}, profile {plan.profile.profile}", "bold")
    run.predict(examples)
    _require_enough(plan, len(run.predictions))
    report_quality(run.predictions, plan.task.labels)
    second = run.predictions[1::2]
    first = run.predictions[::2][: len(second)]
    originals = features.of_originals(run, first).features
    result = Detection(
        task=plan.task.task, pairs=len(first), protocol=protocol, setup=setup_of(run), environment=environment(run)
    )
    for name, kind, (others, unchanged), identity in _rows(run, first, second):
        verdicts = _verdicts(run, name, originals, others, protocol)
        row = DetectionRow(
            name=name,
            kind=kind,
            accuracies=[verdict.accuracy for verdict in verdicts],
            trees=[verdict.trees for verdict in verdicts],
            unchanged=unchanged,
            identity=identity,
        )
        note(f"{name}: {row.mean:.3f} ± {row.deviation:.3f}")
        result.rows.append(row)
        path = save_detection(output, result)
    return result, path


def _rows(
    run: Run, first: list[Prediction], second: list[Prediction]
) -> Iterator[tuple[str, str, features.Embedded, dict[str, Any]]]:
    """Each row's name, kind, features and identity, computed when its turn comes."""
    yield REFERENCE, REFERENCE, features.of_originals(run, second)._replace(unchanged=0), {}
    for method in run.plan.methods:
        yield method.label, "method", features.of_method(run, first, method), _method_identity(run, method)
    for label in run.plan.strategies:
        yield label, "strategy", features.of_strategy(run, first, label), run.strategy_identity(label)


def _method_identity(run: Run, method: ChosenMethod) -> dict[str, Any]:
    """Without its options, which a single greedy draw doesn't use."""
    return {key: value for key, value in run.roster.method_identity(method).items() if key != "options"}


def _verdicts(run: Run, name: str, originals: np.ndarray, others: np.ndarray, protocol: Protocol) -> list[Verdict]:
    """A repeat has its own split and forest. Each is grown in a thread, and stored when it is done."""
    from sklearn.utils.parallel import Parallel, delayed

    data = hashlib.sha256(originals.tobytes() + others.tobytes()).hexdigest()
    seeds = keyed_rng(run.plan.settings.seed, "forests").integers(2**32, size=protocol.repeats).tolist()
    by_key = {keys.key("forest", data, seed, protocol.most_trees, version("scikit-learn")): seed for seed in seeds}
    work = Work()
    found = work.get(by_key)
    missing = [key for key in by_key if key not in found]
    grow = Parallel(torch.get_num_threads(), prefer="threads", return_as="generator")
    with progress(f"Growing forests for {name}") as advance:
        verdicts = grow(delayed(tell_apart)(originals, others, by_key[key], protocol.most_trees) for key in missing)
        for key, verdict in zip(missing, verdicts, strict=True):
            found |= work.put([Entry(key, "forest", run.plan.task.task, name, verdict)])
            advance(1 / len(missing))
    return [Verdict(*found[key]) for key in by_key]
