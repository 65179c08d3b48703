"""Attribution alone: cfbench against other libraries, on the same predictions."""

import importlib
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.agreement import agreement, meaning_of_figures
from benchmarks.meter import Reading, metered
from benchmarks.rivals.case import Case
from benchmarks.showing import megabytes, print_table
from cfbench.attribution.choosing import ChosenMethod
from cfbench.attribution.running import attribute
from cfbench.core.console import note
from cfbench.models.loading import Family, load_model
from cfbench.predictors.base import TransformerPredictor
from cfbench.predictors.predictions import Prediction
from cfbench.predictors.source import resolve_source
from cfbench.run.plan import Plan

BATCH_SIZES = {"cpu": (8, 16, 32, 64), "mps": (32, 128), "cuda": (32, 128, 512)}
Explain = Callable[[], Sequence[Any]]


def compare_methods(
    plan: Plan, predictor: TransformerPredictor, predictions: list[Prediction], rivals: Sequence[str], repeats: int
) -> bool:
    """Prints a table, and returns whether the answers agree wherever the definitions do."""
    source, hardware = resolve_source(plan.predictor), predictor.hardware
    cases = [_case(prediction, predictor) for prediction in predictions]
    family: Family = "causal" if source.family == "causal" else "classifier"
    given = (predictor.tokenizer, predictor.stand_in_embedding("pad"))
    batch_sizes = BATCH_SIZES[hardware.device.type]
    libraries, in_float32 = {}, {}
    for name in rivals:
        if source.family == "causal" or name == "captum":
            module = importlib.import_module(f"benchmarks.rivals.with_{name.replace('-', '_')}")
            model = load_model(source.model, family, hardware.dtype).eval().to(hardware.device)
            libraries[name] = (module, {batch: module.explainers(model, *given, batch) for batch in batch_sizes})
            if hardware.dtype != torch.float32 and module.SAME_DEFINITION:
                model = load_model(source.model, family, torch.float32).eval().to(hardware.device)
                in_float32[name] = module.explainers(model, *given, batch_sizes[1])
    rows, agree = [], True
    for method in plan.methods:
        contenders: dict[str, tuple[str, Explain]] = {
            "cfbench": ("auto", partial(_own, method, predictor, predictions))
        }
        for name, (_, by_batch) in libraries.items():
            if own := {batch: all_[method.label] for batch, all_ in by_batch.items() if method.label in all_}:
                batch = _fastest_batch(own, cases, method)
                contenders[name] = (str(batch), partial(own[batch], cases))
        if len(contenders) == 1:
            continue
        readings: dict[str, list[Reading]] = {name: [] for name in contenders}
        answers = {}
        _own(method, predictor, predictions[:1])  # the others were warmed up by their trials
        for _ in range(repeats):  # in turns, so that a slow spell of the machine meets them all
            for name, (_, explain) in contenders.items():
                with metered(hardware) as reading:
                    answers[name] = explain()
                readings[name].append(reading)
                note(f"{method.label} by {name}: {reading.seconds:.2f} s", "dim")
        best = {name: min(own, key=lambda reading: reading.seconds) for name, own in readings.items()}
        for name, reading in best.items():
            difference = ""
            if name != "cfbench" and method.label in libraries[name][0].SAME_DEFINITION:
                exact = in_float32[name][method.label](cases) if name in in_float32 else None
                holds, difference = agreement(answers["cfbench"], answers[name], exact)
                agree &= holds
            figures = [f"{reading.seconds / len(cases):.4f}", f"{reading.seconds / best['cfbench'].seconds:.2f}"]
            figures += [
                f"{reading.operations / len(cases) / 1e9:,.0f}",
                megabytes(reading.peak_bytes),
                f"{reading.share:.0%}",
                difference,
            ]
            rows.append([method.label, name, contenders[name][0], *figures])
    header = [
        "method",
        "by",
        "batch",
        "s an example",
        "times cfbench's",
        "GFLOP",
        "peak memory",
        "matrix rate",
        "difference",
    ]
    print_table(f"Attribution: {source.model}, {len(cases)} examples, the best of {repeats}", header, rows)
    note(meaning_of_figures(hardware.dtype_name))
    note("It is shown where the definitions are the same. benchmarks/rivals/ says what each library computes.")
    return agree


def _own(method: ChosenMethod, predictor: TransformerPredictor, predictions: list[Prediction]) -> list[Any]:
    return [one.scores for one in attribute([(prediction, method) for prediction in predictions], predictor, 0)]


def _fastest_batch(by_batch: dict[int, Any], cases: list[Case], method: ChosenMethod) -> int:
    """By a trial on as few cases as fill the largest batch."""
    passes = method.passes(len(cases[0].unit_tokens))
    trial = cases[: math.ceil(max(by_batch) / (passes.scores + passes.gradients if passes else 1))]
    seconds = {}
    for batch, explain in by_batch.items():
        started = time.perf_counter()
        explain(trial)
        seconds[batch] = time.perf_counter() - started
        if sum(seconds.values()) < 5:  # a first call's set-up would decide so short a trial
            started = time.perf_counter()
            explain(trial)
            seconds[batch] = time.perf_counter() - started
    return min(seconds, key=seconds.__getitem__)


def _case(prediction: Prediction, predictor: Any) -> Case:
    encoded, target, foil = prediction.encoded, prediction.target, prediction.foil
    outputs = predictor.outputs if hasattr(predictor, "outputs") else [ids[0] for ids in predictor.label_ids]
    return Case(encoded.prompt, list(encoded.row.ids), encoded.unit_tokens, outputs, predictor.offsets, target, foil)
