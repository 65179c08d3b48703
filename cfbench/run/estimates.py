"""What a run still has to do, what it will download, and how long it will take."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from cfbench.attribution.choosing import ChosenMethod
from cfbench.config.profile import EditorSpec, PredictorSpec
from cfbench.core.console import duration, note, printable, size, stdout
from cfbench.core.selection import LEVELS
from cfbench.core.text import Example, Fields
from cfbench.models.checkpoints import steps_done
from cfbench.models.files import cached_file, model_config
from cfbench.models.hardware import PASS_TOKENS, Hardware
from cfbench.models.heads import blocks
from cfbench.models.loading import Family, context_window, empty_model, load_tokenizer
from cfbench.models.onednn import onednn_linear, prefers_onednn
from cfbench.models.trained import TrainingJob, step_count
from cfbench.predictors.base import Predictor
from cfbench.predictors.encoding import ClassifierEncoder, Encoder, PromptEncoder, as_taken, with_units
from cfbench.predictors.function import FunctionPredictor
from cfbench.predictors.predictions import Prediction
from cfbench.predictors.prompts import build_prompt
from cfbench.predictors.source import resolve_source
from cfbench.predictors.user_functions import find_function
from cfbench.results.schema import ORACLE, RULE_CASES, Trajectory
from cfbench.run import greedy
from cfbench.run import search as flip_search
from cfbench.run.executor import EDIT_PASSES
from cfbench.run.greedy import tries
from cfbench.run.model_manager import PREDICTOR
from cfbench.run.pipeline import Run
from cfbench.run.search import Trial, search_flips
from cfbench.run.starting import check_models

PROBE_SECONDS = 0.6
EFFICIENCY = {"cpu": 0.72, "mps": 0.6, "cuda": 0.55}  # a model's share of the matrix-product rate
LAYER_SECONDS = 5e-4  # a block's Python, for each pass
# How far a search goes is known only afterwards. About this share goes on at each level: 3.2 levels in all.
GOES_ON = 0.78
# Python's part, in seconds, which is what counts on a GPU and for tiny models.
AN_ASKED_TOKEN, AN_ATTRIBUTION, A_STEP, AN_EDITED_UNIT = 4e-7, 5e-4, 3e-4, 6e-5
A_LOAD, A_LOADED_PARAMETER = 1.0, 5e-9
AN_UPDATED_PARAMETER = {"cpu": 6e-9, "mps": 5e-10, "cuda": 2e-11}
SELECTED = 0.25  # the share of the units that an average step replaces
DISTINCT_FILLS = 0.85  # a generator's passes that no other sample shares
CUE_TOKENS = 10
TEXTS_MEASURED = 64  # of the training split
LONG_RUN_SECONDS, BUDGET_HINT_SECONDS = 60, 1800
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@cache
def matrix_rate(device: torch.device, dtype: torch.dtype, onednn: bool) -> float:
    """Operations a second, on products of the size that a pass has."""
    linear = onednn_linear if onednn else F.linear
    rows, width = (768, 768) if device.type == "cpu" else (8192, 2048)
    if device.type == "cpu" and dtype != torch.float32:  # emulated, it can be hundreds of times slower
        rows = 16
    values, weights = (torch.randn(count, width).to(device, dtype) for count in (rows, 4 * width))
    rates: list[float] = []
    began = time.perf_counter()
    while len(rates) < 3 or time.perf_counter() - began < PROBE_SECONDS:
        started = time.perf_counter()
        for _ in range(repeats := 1 if device.type == "cpu" else 8):
            product = linear(values, weights)
        product[0, 0].item()
        rates.append(repeats * 2 * rows * weights.numel() / (time.perf_counter() - started))
    return sorted(rates)[3 * len(rates) // 4]  # above the median, since whatever disturbs a timing slows it


@dataclass(frozen=True)
class Speed:
    hardware: Hardware
    parameters: int
    body: int  # the blocks' parameters
    head: int  # a language model's output layer's
    layers: int
    width: int

    def seconds(self, tokens: float, context: float, outputs: float = 0, gradients: bool = False) -> float:
        """Of forward passes over tokens that each attend to `context` others, with `outputs` rows of all logits."""
        device = self.hardware.device
        operations = 2 * (tokens * (self.body + 3 * self.layers * self.width * context) + outputs * self.head)
        passes = tokens / PASS_TOKENS["forward"][device.type]
        onednn = prefers_onednn(device, self.hardware.dtype) and not gradients
        rate = matrix_rate(device, self.hardware.dtype, onednn) * EFFICIENCY[device.type]
        return operations / rate + passes * self.layers * LAYER_SECONDS


def speed_of(name: str, family: Family, hardware: Hardware) -> Speed:
    model = empty_model(name, family)
    everything, embeddings = (
        sum(w.numel() for w in part.parameters()) for part in (model, model.get_input_embeddings())
    )
    body = sum(weights.numel() for block in blocks(model) for weights in block.parameters()) or everything - embeddings
    head = 0 if family == "classifier" else embeddings
    layers = getattr(model.config, "num_hidden_layers", 1)
    return Speed(hardware, everything, body, head, layers, model.get_input_embeddings().weight.shape[1])


@dataclass(frozen=True)
class MeasuredSpeed(Speed):
    """A function's, whose tokens are here its words."""

    a_token: float

    def seconds(self, tokens: float, context: float, outputs: float = 0, gradients: bool = False) -> float:
        return tokens * self.a_token


def speed_of_function(predictor: Predictor, texts: Sequence[Fields], hardware: Hardware) -> Speed:
    encoded = list(map(predictor.encode, texts))
    started = time.perf_counter()
    predictor.scores([one.row for one in encoded])
    a_word = (time.perf_counter() - started) / max(1, sum(len(one.units) for one in encoded))
    return MeasuredSpeed(hardware, 0, 0, 0, 0, 0, a_word)


class Size(NamedTuple):
    units: int
    text: int  # tokens
    opening: int  # tokens before the text that a causal model computes once for all rows
    row: int
    fields: int
    is_cut: bool = False


class Ruler:
    def __init__(self, run: Run) -> None:
        self._run, self._plan = run, run.plan
        self.source = resolve_source(run.plan.predictor)

    def size(self, example: Example) -> Size:
        unit, fields = self._plan.settings.unit, example.fields
        if self.source.family == "function":
            words = self.function.encode(fields)
            return Size(len(with_units(words, unit).units), len(words.units), 0, len(words.units), len(fields))
        encoded = with_units(as_taken(self._encoder.encode, fields, self.window, self._plan.predictor.truncate), unit)
        opening = min(encoded.text_tokens, default=0) if self.source.family == "causal" else 0
        tokens, row = len(encoded.text_tokens), len(encoded.row.ids)
        return Size(len(encoded.units), tokens, opening, row, len(fields), encoded.fields != fields)

    @cached_property
    def function(self) -> FunctionPredictor:
        task = self._plan.task
        return FunctionPredictor(find_function(self.source.model), task.labels, list(task.columns), None)

    @cached_property
    def window(self) -> int:
        model = empty_model(self.source.model, "causal" if self.source.family == "causal" else "classifier")
        own = context_window(model, self._encoder.tokenizer)
        return min(own, self._plan.predictor.max_tokens or own)

    @cached_property
    def _encoder(self) -> Encoder:
        plan, tokenizer = self._plan, load_tokenizer(self.source.model)
        if self.source.family == "classifier":
            return ClassifierEncoder(tokenizer)
        shots = self._run.manager.training[: plan.predictor.num_fewshot] if plan.predictor.num_fewshot else []
        return PromptEncoder(tokenizer, build_prompt(plan.task, self.source.prompt, tokenizer, shots))


@dataclass
class Survey:
    training_jobs: dict[str, TrainingJob] = field(default_factory=dict)  # by the model's label
    trained_earlier: set[str] = field(default_factory=set)  # those of them that an earlier run of the command trains
    sample: dict[str, Example] = field(default_factory=dict)  # by id, as are the examples below
    unpredicted: list[str] = field(default_factory=list)
    unattributed: list[tuple[str, ChosenMethod]] = field(default_factory=list)
    steps: dict[str, dict[str, float]] = field(default_factory=dict)  # expected, by strategy and example
    likelihoods: dict[str, dict[str, float]] = field(default_factory=dict)  # those of the steps that get one
    unsought: list[tuple[str, str, str]] = field(default_factory=list)  # a greedy search, its strategy, the example

    def add_steps(self, strategy: str, example: str, count: float, wants_nll: bool = False) -> None:
        if count:
            for counts in (self.steps, self.likelihoods) if wants_nll else (self.steps,):
                own = counts.setdefault(strategy, {})
                own[example] = own.get(example, 0) + count

    @property
    def strategies(self) -> set[str]:
        """Those with work left."""
        return {*self.steps, *(label for _, label, _ in self.unsought)}

    @property
    def is_done(self) -> bool:
        return not (self.training_jobs or self.unpredicted or self.unattributed or self.strategies)


def survey(run: Run, examples: Sequence[Example]) -> Survey:
    plan, manager = run.plan, run.manager
    found = Survey({label: job for label, job in manager.training_jobs.items() if manager.needs_training(label)})
    manager.check_training_data()
    looks: list[tuple[Example, Prediction | str | None]] = [(example, None) for example in examples[: plan.limit]]
    if examples and PREDICTOR not in found.training_jobs:
        looks = list(run.sample(examples, run.stored))
    found.sample = {example.id: example for example, look in looks if not isinstance(look, str)}
    found.unpredicted = [example.id for example, look in looks if look is None]
    found.unattributed = [(id_, method) for id_ in found.unpredicted for method in plan.methods]
    predictions = [look for _, look in looks if isinstance(look, Prediction)]
    checked = set(list(found.sample)[: flip_search.FITNESS_EXAMPLES])
    for part in run.parts(predictions, len(plan.methods)):
        ranked = _rankings(run, part, found)
        for label in plan.strategies:
            tried: list[Trial] = []
            for one, own in ranked:
                tried += flip_search.example_trials(
                    plan, one, own, label, one.example.id in checked, manager.has_likelihoods
                )
            _survey_searches(run, label, tried, found)
            _survey_greedy(run, label, part, found)
    for label in plan.strategies:
        kinds = {method.label: flip_search.method_kinds(plan, method, label) for method in plan.methods}
        for id_, method in found.unattributed:
            for kind in kinds[method.label]:
                steps = levels_to_come(len(LEVELS), kind.passes_flips) * _distinct(run)
                found.add_steps(label, id_, steps, kind.wants_nll)
        for id_ in found.unpredicted:
            found.add_steps(label, id_, 2 * (id_ in checked and flip_search.checks_fitness(plan, label)))
            found.unsought += [(search, label, id_) for search in greedy.greedy_searches(plan, label)]
    return found


def _rankings(run: Run, part: list[Prediction], found: Survey) -> list[tuple[Prediction, list[flip_search.Ranked]]]:
    wanted = [(prediction, method) for prediction in part for method in run.plan.methods]
    rankings: dict[str, list[flip_search.Ranked]] = {prediction.example.id: [] for prediction in part}
    # Without its generator an attribution has no key.
    known = iter(run.stored.attributions([pair for pair in wanted if pair[1].resource not in found.training_jobs]))
    for prediction, method in wanted:
        if method.resource in found.training_jobs or (attribution := next(known)) is None:
            found.unattributed.append((prediction.example.id, method))
        elif ranking := run.ranking(prediction, attribution):
            rankings[prediction.example.id].append((method, ranking))
    return list(zip(part, rankings.values(), strict=True))


def _survey_searches(run: Run, label: str, tried: list[Trial], found: Survey) -> None:
    walks = [Trajectory()] * len(tried) if label in found.training_jobs else search_flips(tried, run.stored.outcomes)
    for trial, walk in zip(tried, walks, strict=True):
        if trial.passes_flips or walk.flipped_at is None:
            levels = levels_to_come(len(trial.levels) - len(walk.steps), trial.passes_flips)
            found.add_steps(label, trial.prediction.example.id, levels * _distinct(run), trial.wants_nll)


def _survey_greedy(run: Run, label: str, part: list[Prediction], found: Survey) -> None:
    for search in greedy.greedy_searches(run.plan, label):
        for one in part:
            if label in found.training_jobs or run.greedy(search, label, [one], run.stored) == [None]:
                found.unsought.append((search, label, one.example.id))


def levels_to_come(levels: int, passes_flips: bool) -> float:
    return sum((1 if passes_flips else GOES_ON) ** level for level in range(levels))


def _distinct(run: Run) -> float:
    """Methods often agree: seven of them need about three quarters of their steps."""
    return len(run.plan.methods) ** -0.15


class Line(NamedTuple):
    stage: str
    amount: str
    seconds: float | None  # None where it can't be known


class Timing:
    def __init__(self, run: Run, missing: Survey) -> None:
        self._run, self._missing = run, missing
        needed = {*missing.strategies, *missing.training_jobs, *(method.resource for _, method in missing.unattributed)}
        self.writers = {
            label: speed_of(spec.model, spec.family, run.hardware)
            for label, spec in run.plan.writers.items()
            if label in needed
        }

    @cached_property
    def predictor(self) -> Speed:
        if (source := self.ruler.source).family == "function":
            texts = [example.fields for example in self._missing.sample.values()][:TEXTS_MEASURED]
            return speed_of_function(self.ruler.function, texts, self._run.hardware)
        return speed_of(source.model, source.family, self._run.hardware)

    def lines(self) -> Iterator[Line]:
        missing = self._missing
        attributing = self._busy(sum(self._tokens_asked(*pair) for pair in missing.unattributed))
        for label, job in missing.training_jobs.items():
            if label in missing.trained_earlier:
                continue
            steps = step_count(job.training, len(job.examples)) - steps_done(job.checkpoint)
            amount = f"{'at most ' * bool(job.training.early_stopping)}{steps:,} steps"
            yield Line(f"train {label.lstrip(':') or 'the predictor'}", amount, steps * self._step(label, job))
        loaded = [*self.writers.values(), *([self.predictor] if missing.sample else [])]
        yield Line("load models", f"{len(loaded)}", sum(A_LOAD + A_LOADED_PARAMETER * one.parameters for one in loaded))
        if missing.unpredicted:
            rows = 1 + self._run.plan.predictor.calibration_texts / len(missing.sample)
            seconds = sum(self._scores(self.sizes[id_], rows, 0) for id_ in missing.unpredicted)
            if shortcut := self._run.plan.task.shortcut:
                seconds *= 1 + RULE_CASES * (1 if shortcut == "single" else 3) / len(missing.sample)
            yield Line("predict", f"{len(missing.unpredicted):,} examples", seconds)
        differentiated: set[str] = set()
        for method in self._run.plan.methods:
            if ids := [id_ for id_, other in missing.unattributed if other is method]:
                each = [self._attribution(id_, method, differentiated) for id_ in ids]
                total = None if None in each else sum(one or 0 for one in each) / attributing
                yield Line(f"attribute with {method.label}", f"{len(ids):,} examples", total)
        for label in self._run.plan.strategies:
            if steps_by_id := missing.steps.get(label):
                sizes = [(self.sizes[id_], steps) for id_, steps in steps_by_id.items()]
                is_editor = label in self.writers
                tokens = sum(steps * (EDIT_PASSES * size.text if is_editor else size.row) for size, steps in sizes)
                together = 1 if is_editor else len(missing.steps.keys() - self.writers.keys())
                busy = self._busy(together * tokens / len(LEVELS))
                seconds = (self._search(label, steps_by_id) + self._likelihoods(label)) / busy
                yield Line(f"search with {label}", _about(steps_by_id), seconds)
        for search, label in dict.fromkeys(one[:2] for one in missing.unsought):
            steps_by_id = {id_: self._tries(search, id_) for *own, id_ in missing.unsought if own == [search, label]}
            yield Line(f"seek the {search} under {label}", _about(steps_by_id), self._search(label, steps_by_id))

    def an_example(self, method: ChosenMethod) -> float:
        """The seconds that this method adds for an average example of which the cache has nothing."""
        steps = dict.fromkeys(self.sizes, levels_to_come(len(LEVELS), passes_flips=False))
        seconds = sum(self._search(label, steps) for label in self._run.plan.strategies)
        for id_, size in self.sizes.items():
            seconds += self._attribution(id_, method, set()) or self._scores(size, method.rows(size.units), 0)
        return seconds / len(self.sizes) / self._run.processes.size

    def _tries(self, search: str, id_: str) -> float:
        """An oracle mostly ends within its first level. The four beam searches share their first rounds."""
        units = self.sizes[id_].units
        return tries(units, 1) if search == ORACLE else 3.2 * self._run.plan.settings.beams * tries(units)

    def _busy(self, tokens: float) -> int:
        """How many processes get a job where so many tokens are asked for at once."""
        return min(self._run.processes.size, 1 + int(tokens // self._run.executor.job_tokens))

    def _tokens_asked(self, id_: str, method: ChosenMethod) -> int:
        return method.rows(self.sizes[id_].units) * self.sizes[id_].row

    @cached_property
    def sizes(self) -> dict[str, Size]:
        return {id_: self.ruler.size(example) for id_, example in self._missing.sample.items()}

    @cached_property
    def ruler(self) -> Ruler:
        return Ruler(self._run)

    def _scores(self, size: Size, rows: float, alike: float, gradients: bool = False) -> float:
        shared = size.opening + alike * size.text * (self.ruler.source.family == "causal")
        seconds = self.predictor.seconds(rows * (size.row - shared), size.row, gradients=gradients)
        return seconds + rows * size.row * AN_ASKED_TOKEN

    def _attribution(self, id_: str, method: ChosenMethod, differentiated: set[str]) -> float | None:
        size = self.sizes[id_]
        if (passes := method.passes(size.units)) is None:
            return None
        backward = passes.objectives if len(self._run.plan.task.labels) > 2 else 1
        gradients = 0 if passes.is_shared and id_ in differentiated else passes.gradients
        differentiated |= {id_} if passes.is_shared else set()
        scoring = self._scores(size, passes.scores, passes.alike)
        scoring += self._scores(size, gradients * (1.3 + backward), 0, gradients=True)
        if method.resource in self.writers:
            fills, row = passes.fills * size.text / max(1, size.units), size.text + 3
            scoring += self.writers[method.resource].seconds(DISTINCT_FILLS * fills * row, row, fills)
            scoring += passes.scores * size.text * AN_EDITED_UNIT / 3
        return scoring + AN_ATTRIBUTION * (1 + gradients)

    def _search(self, label: str, steps_by_id: Mapping[str, float]) -> float:
        spec = self._run.plan.strategies[label]
        seconds = 0.0
        for id_, steps in steps_by_id.items():
            size = self.sizes[id_]
            # A row begins like another up to its first changed unit, which comes early in a long text.
            alike = min(0.3, 5 / max(1, size.units))
            seconds += self._scores(size, steps, alike + _gone(label) * (1 - alike)) + steps * A_STEP
            seconds += steps * _edit(spec, self.writers[label], size) if spec else 0
        return seconds

    def _likelihoods(self, label: str) -> float:
        seconds = 0.0
        for id_, steps in self._missing.likelihoods.get(label, {}).items():
            size = self.sizes[id_]
            read = size.opening + size.text if label == "att-zero" else size.text * (1 - _gone(label))
            seconds += self.predictor.seconds(steps * read, size.row, steps * size.text)
        return seconds

    def _step(self, label: str, job: TrainingJob) -> float:
        speed, spec = self.writers.get(label) or self.predictor, job.spec
        examples = job.examples[:TEXTS_MEASURED]
        if not isinstance(spec, PredictorSpec):
            tokenizer = load_tokenizer(spec.model)
            texts = [text for example in examples for text in example.fields.values()]
            text = float(np.minimum([len(tokenizer.tokenize(text)) for text in texts], spec.window).mean())
            tokens, outputs = (2 * text + 4, text + 1) if spec.kind == "causal" else (text + 4, 0.28 * text)
            tokens += text * (len(examples[0].fields) - 1)
        else:
            tokens, outputs = float(np.mean([self.ruler.size(example).row for example in examples])), 1
        rows = job.training.batch_size / self._run.processes.size
        forward = speed.seconds(rows * tokens, tokens, rows * outputs, gradients=True)
        passes = (2.4 if job.training.lora else 3.3) * forward
        learning = 0 if job.training.lora else speed.body if job.training.freeze_embeddings else speed.parameters
        update = learning * AN_UPDATED_PARAMETER[speed.hardware.device.type]
        return passes + update + 4 * speed.layers * LAYER_SECONDS


def _about(steps_by_id: Mapping[str, float]) -> str:
    return f"about {float(f'{sum(steps_by_id.values()):.2g}'):,.0f} steps"


def _gone(strategy: str) -> float:
    """The share of a text that the predictor doesn't compute."""
    return SELECTED * (strategy in ("erase", "att-zero"))


def _edit(spec: EditorSpec, speed: Speed, size: Size) -> float:
    views, slots, context = 2 if spec.guidance else 1, SELECTED * size.text, min(size.text, spec.window)
    if spec.kind != "causal":
        rounds = min(3.2, 0.6 + slots / size.fields / 2)
        tokens, outputs = views * rounds * size.fields * (size.text + CUE_TOKENS), views * slots * (1 + rounds) / 2
    elif spec.decoding == "free":
        outputs = views * spec.beams * size.text
        tokens, context = size.text + outputs, 8 * context
    else:
        outputs = slots * (views + spec.beams)
        tokens, context = size.text + views * (4 + 0.8 * size.text) + outputs, 8 * context
    return speed.seconds(tokens, context, outputs) + size.text * AN_EDITED_UNIT


def announce(run: Run, examples: Sequence[Example], dry_run: bool = False, after: Sequence[Run] = ()) -> list[str]:
    """Check the models and print the estimate. Returns the strategies that have work left.

    A model that is trained by one of the runs that it comes `after` is counted there.
    """
    missing = survey(run, examples)
    earlier = {job.folder for other in after for job in other.manager.training_jobs.values()}
    missing.trained_earlier = {label for label, job in missing.training_jobs.items() if job.folder in earlier}
    say: Callable[[str], None] = (lambda line: stdout.print(printable(line), soft_wrap=True)) if dry_run else note
    if missing.is_done:
        say(f"Nothing is left to compute for {run.plan.task.task}: the cache has it all.")
    else:
        check_models(run.plan)
        for line in _estimate(run, missing, dry_run):
            say(line)
    return [label for label in run.plan.strategies if label in missing.strategies]


def _estimate(run: Run, missing: Survey, in_full: bool) -> list[str]:

    timing = Timing(run, missing)
    lines = list(timing.lines())
    total = sum(line.seconds or 0 for line in lines)
    models = {run.plan.writers[label].model: speed for label, speed in timing.writers.items()}
    if missing.sample and timing.ruler.source.family != "function":
        models[timing.ruler.source.model] = timing.predictor
    downloads = [
        f"{name} ({size(speed.parameters * _stored_bytes(name))})" for name, speed in models.items() if _is_absent(name)
    ]

    where = (
        f"{run.processes.size} processes on {run.hardware.device.type}"
        if run.processes.size > 1
        else str(run.hardware.device)
    )
    said = [f"Estimate for {run.plan.task.task}: about {duration(total)} ({where})."]
    if cut := sum(one.is_cut for one in timing.sizes.values()):
        said.insert(0, f"Truncation: {cut} of {len(timing.sizes)} texts are cut to {timing.ruler.window} tokens.")
    if in_full or total >= LONG_RUN_SECONDS:
        stages, amounts = max(len(line.stage) for line in lines), max(len(line.amount) for line in lines)
        for stage, amount, seconds in lines:
            said.append(
                f"  {stage:<{stages}}  {amount:>{amounts}}  {'unknown' if seconds is None else duration(seconds)}"
            )
    if any(line.seconds is None for line in lines):
        said.append("It leaves out methods that don't declare their 'passes'.")
    if total >= BUDGET_HINT_SECONDS and run.plan.settings.data:
        said.append("To fit it into less, give a time, as in --budget 20m.")
    if downloads or in_full:
        said.append(f"Downloads, which add to that: {', '.join(downloads)}." if downloads else "Nothing to download.")
    return said


def _is_absent(name: str) -> bool:
    return not Path(name).is_dir() and not any(isinstance(cached_file(name, file), str) for file in _WEIGHTS)


def _stored_bytes(name: str) -> int:
    config = model_config(name)
    return 2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4
