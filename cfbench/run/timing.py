"""The seconds that a run's work takes: its size in tokens, times the speed of the model that does it.

The predictor's speed comes from timing real examples. Any model that is not at hand, because it has yet to be
downloaded or trained or because this is a dry run, is taken to be as fast as its weights can be multiplied here.
"""

import time
import timeit
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, cast

import torch

from cfbench.attribution.choosing import PARENT, ChosenMethod
from cfbench.config.profile import EditorSpec, PredictorSpec
from cfbench.core.errors import UnusableExample
from cfbench.core.inputs import once_in_a_run
from cfbench.core.text import Content, Example
from cfbench.editors.replacements import NEUTRAL_PASSES
from cfbench.editors.slots import FILL_ROUNDS
from cfbench.models.files import cached_file, without_files
from cfbench.models.hardware import Hardware, for_inference
from cfbench.models.loading import Family, empty_model, shared_tokenizer
from cfbench.models.optimisations import refusing_failures
from cfbench.models.tokens import count_segments
from cfbench.models.trained import step_count
from cfbench.models.training import steps_done
from cfbench.predictors.encoding import with_units
from cfbench.predictors.external import ServedModel
from cfbench.predictors.interface import Capability, Encoded, Predictor
from cfbench.predictors.source import resolve_source
from cfbench.results.schema import RULE_CASES
from cfbench.run.plan import Plan
from cfbench.run.resources import OOD_MODEL, PREDICTOR, has_likelihoods_under
from cfbench.run.runner import GENERATING_PASSES, Run

# What a search will need is known only afterwards. These are typical of the leaderboard's runs.
UNFLIPPED_SHARE = 0.78  # of the searches go on after each level, which makes 3.2 levels in all
SELECTED_SHARE = 0.25  # of the units are replaced in an average step
CUE_TOKENS, HYPOTHESIS_TOKENS = 10, 7
ANSWER_TOKENS = 8  # in a generated answer with its ending, unless the task allows fewer
REPLY_STATEMENTS, STATEMENT_TOKENS = 4, 25  # in a generated reply to a chat
CROSS_ATTENTION_SHARE = 1 / 6  # of an encoder's work on a token, for each sequence that its decoder reads
LOADED_PARAMETERS_A_SECOND = 1e8
TEXTS_MEASURED = 64
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
UNTIMED_SECONDS = 1e-6  # for a token, if the predictor can take none of the examples
TIMED_SECONDS = 0.25  # real examples are scored in ever larger batches, until one takes this long
# A pass through a whole model, in units of its matrix products alone; and the other kinds of pass, in units of that.
OVERHEAD, GRADIENT, TRAINING = 1.25, 2.3, 3.6
UPDATE_OPERATIONS = 150  # the optimiser's step for one weight takes as long as so many
TOKENS_THAT_DOUBLE = 6  # times the model's width: in a row of that length, attention costs as much as the weights


class Size(NamedTuple):
    """An example as the predictor will find it."""

    units: int
    text: int  # tokens
    shared: int  # tokens before the text, which a causal model computes once for all rows
    row: int
    fields: int  # editable ones
    is_truncated: bool
    following: float = 0  # the tokens of all its options, or of its answer, which are scored after every row
    sequences: int = 0  # the number of those options or answers
    statements: int = 1  # each of which takes its own gradients and edits


class ModelSpeed:
    """Seconds for one token of a model, in rows of a given length. Of an encoder-decoder, that is the encoder's."""

    def __init__(self, name: str, family: Family, hardware: Hardware, row_length: int) -> None:
        self.name, self.has_decoder = name, family == "encoder-decoder"
        self.parameters, self.embedding_parameters, width, multiplied = _shape(name, family)
        # The cost of all logits at one position, relative to a token's way through the blocks
        self.output_share = 0 if family == "classifier" else self.embedding_parameters / multiplied
        an_operation, attention = _seconds_an_operation(hardware, width), row_length / (TOKENS_THAT_DOUBLE * width)
        self.forward = 2 * multiplied * (OVERHEAD + attention) * an_operation
        self.update = UPDATE_OPERATIONS * an_operation


@cache
def _shape(name: str, family: Family) -> tuple[int, int, int, int]:
    """Count all weights and the embeddings', the model's width, and the weights that multiply each token."""
    with refusing_failures(model := empty_model(name, family)):
        embeddings = model.get_input_embeddings().weight
    stack = model.get_encoder() if family == "encoder-decoder" else model.base_model
    return _count(model), embeddings.numel(), embeddings.shape[1], max(1, _count(stack) - embeddings.numel())


@cache
@torch.no_grad()
def _seconds_an_operation(hardware: Hardware, width: int) -> float:
    """Time a linear layer on a batch. That is small where half precision is emulated, hundreds of times slower."""
    tokens, width = 4 if hardware.is_emulated else hardware.batch_limit("forward").tokens, min(width, 1024)
    layer = torch.nn.utils.skip_init(torch.nn.Linear, width, 3 * width, bias=False, dtype=hardware.dtype)
    layer.weight.fill_(0.01)
    model = for_inference(torch.nn.Sequential(layer), replace(hardware, device_map=False))
    batch = torch.ones(tokens, width, dtype=hardware.dtype).to(hardware.device)
    return _fastest(lambda: model(batch)[0, 0].item()) / (2 * tokens * layer.weight.numel())


def predictor_at_hand(run: Run) -> Predictor | None:
    """Load the predictor, unless it must first be downloaded or trained. All processes call this together."""
    is_there = run.processes.from_leader(
        lambda: run.models.source.has_weights and not is_absent(run.models.source.model)
    )
    return run.models[PREDICTOR] if is_there and not run.models.needs_training(PREDICTOR) else None


def is_absent(name: str) -> bool:
    """Tell whether a model's weights have yet to be downloaded."""
    is_local = without_files(name) or Path(name).exists()
    return not is_local and not any(isinstance(cached_file(name, file), str) for file in _WEIGHTS)


class CostModel:
    """The seconds of each stage of a run, for examples of its sample. Examples go by their ids."""

    def __init__(self, run: Run, sample: Mapping[str, Example], predictor: Predictor | None = None) -> None:
        self._run, self._plan, self._sample, self._predictor = run, run.plan, sample, predictor
        self.traffic: Counter[str] | None = None  # if it is set, a server's work is counted here and not timed
        self._speeds: dict[str, ModelSpeed] = {}  # of the models that were needed so far, by label
        # A suite's runs of one task and model share their examples' sizes.
        task = run.plan.task.model_dump_json(exclude={"task", "description", "twin"})
        self._setup = run.plan.predictor.model_dump_json(), task
        known: dict[str, Size] = once_in_a_run(("sizes", self._setup, run.plan.settings.unit), dict)
        known |= {id_: self._size(example) for id_, example in sample.items() if id_ not in known}
        self.sizes = {id_: known[id_] for id_ in sample}

    def models(self) -> list[tuple[str, int]]:
        """Name the models that the stages timed so far need, with their numbers of parameters."""
        return list({speed.name: speed.parameters for speed in self._speeds.values()}.items())

    def loading(self) -> float:
        return sum(speed.parameters for speed in self._speeds.values()) / LOADED_PARAMETERS_A_SECOND

    def training(self, label: str) -> tuple[int, float]:
        """Return the steps that are left, and their seconds."""
        job, speed = self._run.models.training_jobs[label], self._speed(label)
        examples, recipe = job.examples[:TEXTS_MEASURED], job.training
        if isinstance(job.spec, PredictorSpec):
            tokens = fmean(self._size(example).row for example in examples) + speed.output_share
        else:
            text = min(job.spec.window, self._mean_tokens(job.spec.model, examples))
            # A causal editor reads the text twice and is scored on one copy; a masked one, on its masks.
            read, scored = (2 * text, text) if job.spec.kind == "causal" else (text, SELECTED_SHARE * text)
            tokens = read + CUE_TOKENS / 2 + text * (len(examples[0].content.parts) - 1) + scored * speed.output_share
        seconds = recipe.batch_size / self._run.processes.size * tokens
        if recipe.lora:
            seconds *= GRADIENT * speed.forward
        else:
            frozen = speed.embedding_parameters if recipe.freeze_embeddings else 0
            seconds = seconds * TRAINING * speed.forward + (speed.parameters - frozen) * speed.update
        steps = step_count(recipe, len(job.examples)) - steps_done(job.checkpoint)
        return steps, steps * seconds

    def predicting(self, ids: Sequence[str]) -> float:
        rows = 1 + self._plan.predictor.calibration_texts / len(self.sizes)
        if shortcut := self._plan.task.shortcut:  # the check of the planted rule
            rows += RULE_CASES * (1 if shortcut == "single" else 3) / len(self.sizes)
        sizes = [self.sizes[id_] for id_ in ids]
        if self._plan.task.output_type == "generate_until":  # the prompt is read once more, to write the answer
            written = [self.sizes[id_] for id_ in ids if self._sample[id_].content.answer is None]
            sizes += [size._replace(following=GENERATING_PASSES * size.following) for size in written]
        return sum(self._scoring(size, rows) for size in sizes)

    def attributing(self, method: ChosenMethod, ids: Iterable[str], has_gradient: set[str]) -> float | None:
        """Return None if the method declares no `passes`. `has_gradient` collects the shared gradients so far."""
        seconds, model = 0.0, PREDICTOR
        if method.resource and method.other_method:  # its rows are taken to be as long as the predictor's
            model, method, has_gradient = method.resource, method.other_method, set()
        for id_ in ids:
            size = self.sizes[id_]
            if model != PREDICTOR and not self._run.models.source.has_weights:
                size = size._replace(row=size.text)  # a function's rows are counted in characters
            if (passes := method.passes(size.units)) is None:
                return None
            seconds += self._scoring(size, passes.scores, passes.alike, model)
            if passes.gradients and not (passes.is_shared and id_ in has_gradient):
                speed = self._speed(model)
                further = passes.objectives - 1 if len(self._plan.task.labels) != 2 else 0  # backward passes
                a_token = (GRADIENT + further * (GRADIENT - 1)) * speed.forward
                seconds += (
                    size.statements * passes.gradients * (size.row - size.shared + _continuing(size, speed)) * a_token
                )
            if passes.is_shared:
                has_gradient.add(id_)
            if method.generator and method.resource:
                speed, fills = self._speed(method.resource), passes.fills * size.text / max(1, size.units)
                seconds += fills * (size.text + speed.output_share) * speed.forward
        return seconds / self._run.processes.size

    def fitting(self, method: ChosenMethod) -> float | None:
        """One process fits the method. Its training examples are taken to be as long as those of the sample."""
        if (passes := method.passes(1)) is None:
            return None
        count = min(passes.fit_examples, len(self._run.models.training_examples))
        scoring = sum(self._scoring(size, passes.fit_scores) for size in self.sizes.values())
        return count * (self.predicting(list(self.sizes)) + scoring) / len(self.sizes)

    def searching(self, strategy: str, steps: Mapping[str, float]) -> float:
        editor, seconds = self._plan.strategies[strategy], 0.0
        for id_, count in steps.items():
            seconds += self._scoring(self.sizes[id_], count, _deleted_share(strategy))
            if editor and editor.steers:
                seconds += count * self._editing(strategy, editor, self.sizes[id_])
        return seconds / self._run.processes.size

    def replacing(self, strategy: str, ids: Iterable[str]) -> float:
        """The neutral editor reads each text a few times, with a part of the words masked each time."""
        speed = self._speed(strategy)
        tokens = sum(self.sizes[id_].text for id_ in ids) * (NEUTRAL_PASSES + speed.output_share)
        return tokens * speed.forward / self._run.processes.size

    def replacing_an_example(self) -> float:
        """Return the seconds of an average example's replacements, which all methods share."""
        plan = self._plan
        neutral = [label for label, one in plan.strategies.items() if one and not one.steers and one.model]
        return sum(self.replacing(label, self.sizes) for label in neutral) / len(self.sizes)

    def masking(self, masks: Mapping[str, int]) -> float:
        """Each of the masks of --lds deletes about half of the text."""
        sizes = [(self.sizes[id_], count) for id_, count in masks.items()]
        halves = [(size._replace(row=size.row - size.text // 2), count) for size, count in sizes]
        return sum(self._scoring(size, count) for size, count in halves) / self._run.processes.size

    def likelihoods(self, steps: Mapping[str, float]) -> float:
        if not steps:
            return 0.0
        speed = self._speed(OOD_MODEL if self._plan.settings.ood_model else PREDICTOR)
        tokens = sum(count * self.sizes[id_].text for id_, count in steps.items())
        return tokens * (1 + speed.output_share) * speed.forward / self._run.processes.size

    def an_example(self, method: ChosenMethod) -> float:
        """Return the seconds that this method adds for an average example of which the cache has nothing."""
        seconds = self.attributing(method, self.sizes, set())
        if seconds is None:
            seconds = sum(self._scoring(size, method.rows(size.units)) for size in self.sizes.values())
        plan = self._plan
        for strategy in plan.strategies:
            steps = expected_steps(plan, strategy, len(plan.levels.values), plan.wants_all_levels(method, strategy))
            seconds += self.searching(strategy, {id_: steps * size.statements for id_, size in self.sizes.items()})
            if plan.wants_ood(method) and has_likelihoods_under(plan, strategy):
                seconds += self.likelihoods(dict.fromkeys(self.sizes, steps))
        return seconds / len(self.sizes)

    def _scoring(self, size: Size, rows: float, alike: float = 0.0, model: str = PREDICTOR) -> float:
        """`alike` is the share of the text that a model with a shared prompt needn't compute again."""
        if model == PREDICTOR and self._plan.predictor.server:
            backend = ServedModel.backend(self._plan.predictor, self._run.cache)
            requests, tokens = backend.traffic(size.row, size.following, size.sequences)
            if self.traffic is not None:
                self.traffic.update({"requests": rows * requests, "tokens": rows * tokens})
                return 0.0
            return rows * (size.row * self._function_speed + (requests - 1) * backend.latency)
        if model == PREDICTOR and not self._run.models.source.has_weights:
            return rows * size.row * self._function_speed
        skipped, speed = size.shared + alike * size.text if self._is_causal else 0, self._speed(model)
        return rows * (size.row - skipped + _continuing(size, speed)) * speed.forward

    @property
    def _is_causal(self) -> bool:
        """Only a causal predictor has its own likelihoods, and only it can share a prefix between rows."""
        return Capability.LIKELIHOODS in self._run.models.source.capabilities

    def _editing(self, label: str, editor: EditorSpec, size: Size) -> float:
        views, slots = 2 if editor.guidance else 1, SELECTED_SHARE * size.text  # guidance reads under two labels
        if editor.kind != "causal":
            rounds = min(FILL_ROUNDS, max(1, slots / size.fields))
            tokens, outputs = views * rounds * size.fields * (size.text + CUE_TOKENS), views * slots * (1 + rounds) / 2
        elif editor.decoding == "free":
            outputs = views * editor.beams * size.text
            tokens = size.text + outputs
        else:
            outputs = slots * (views + editor.beams)
            tokens = (1 + views) * size.text + outputs
        speed = self._speed(label)
        return (tokens + outputs * speed.output_share) * speed.forward

    def _speed(self, label: str) -> ModelSpeed:
        if label not in self._speeds:
            length = round(fmean([size.row - size.shared for size in self.sizes.values()] or [32]))
            hardware = self._run.hardware
            if label == PREDICTOR or label in self._plan.other_models:
                is_own = label in (PREDICTOR, PARENT)
                source = self._run.models.source if is_own else resolve_source(self._plan.other_models[label])
                name, family = source.model, cast(Family, source.family)
            elif label == OOD_MODEL:
                name, family = str(self._plan.settings.ood_model), "causal"
            else:
                spec = self._plan.editors_and_generators[label]
                name, family, length = spec.model, spec.family, min(length, spec.window)
                hardware = hardware.for_model(spec)
            speed = self._speeds[label] = ModelSpeed(name, family, hardware, length)
            if label == PREDICTOR and self._predictor:
                speed.forward = self._timed(self._predictor, lambda size: size.row - size.shared)
        return self._speeds[label]

    @cached_property
    def _function_speed(self) -> float:
        """Seconds for a character, or a server's token. A function needs no download, so even a dry run times it."""
        from cfbench.predictors.loading import load_predictor

        spec = self._plan.predictor.model_copy(update={"calibration_texts": 0})
        return self._timed(load_predictor(spec, self._plan.task, self._run.hardware, []), lambda size: size.row)

    def _timed(self, predictor: Predictor, amount: Callable[[Size], float]) -> float:
        """Score some of the sample's examples, and return the seconds for each unit of their `amount`."""
        waiting = ((id_, example) for id_, example in self._sample.items() if self.sizes[id_].row)
        speed, seconds, count = 0.0, 0.0, 2
        while seconds < TIMED_SECONDS and (batch := list(islice(waiting, count))):
            encoded = {id_: predictor.with_labels(predictor.prepare(one.content), ["a"]) for id_, one in batch}
            rows = {
                id_: one.row for id_, one in encoded.items() if isinstance(one, Encoded) and predictor.fits(one.row)
            }
            started = time.perf_counter()
            predictor.scores(list(rows.values()))
            seconds, count = time.perf_counter() - started, 4 * count
            if rows:
                own = seconds / sum(amount(self.sizes[id_]) for id_ in rows)
                speed = min(speed, own) if speed else own
        return speed or UNTIMED_SECONDS

    @property
    def window(self) -> int:
        return self._encoder[1]

    @cached_property
    def _encoder(self) -> tuple[Callable[[Content], Encoded], int]:
        from cfbench.predictors.loading import load_encoder

        if self._predictor:
            return self._predictor.prepare, self._predictor.window
        spec = self._plan.predictor
        shots = self._run.models.training_examples[: spec.num_fewshot] if spec.num_fewshot else []
        return once_in_a_run(
            ("encoder", self._setup), lambda: load_encoder(spec, self._plan.task, shots, self._run.cache)
        )

    def _size(self, example: Example) -> Size:
        try:
            smallest = self._encoder[0](example.content)
        except UnusableExample:
            return Size(0, 0, 0, 0, 1, False)
        encoded, positions = with_units(smallest, self._plan.settings.unit), smallest.text_tokens
        shared = min(positions, default=0) if self._is_causal else 0
        text, texts = len(positions) or len(smallest.units), encoded.content.texts.values()
        size = Size(len(encoded.units), text, shared, encoded.size, len(texts), encoded.content != example.content)
        if self._plan.predictor.hypothesis_template:
            return size._replace(row=len(self._plan.task.labels) * (size.row + HYPOTHESIS_TOKENS))
        size = size._replace(statements=count_statements(self._plan, example))
        if (task := self._plan.task).output_type == "generate_until" and example.content.answer is None:
            usual = REPLY_STATEMENTS * STATEMENT_TOKENS if task.log else ANSWER_TOKENS
            return size._replace(following=min(usual, task.generation_kwargs.max_gen_toks), sequences=1)
        given = example.content.continuations
        a_character = text / max(1, sum(map(len, texts)))  # they are taken to have as many tokens as the text
        return size._replace(following=sum(max(1, a_character * len(one)) for one in given), sequences=len(given))

    @staticmethod
    def _mean_tokens(model: str, examples: Iterable[Example]) -> float:
        tokenizer = shared_tokenizer(model)
        return fmean(len(tokenizer.tokenize(text)) for example in examples for text in example.content.texts.values())


def count_statements(plan: Plan, example: Example) -> int:
    if not plan.task.statements:
        return 1
    if example.content.answer:
        return count_segments(example.content.answer, "sentence")
    return max(1, min(REPLY_STATEMENTS, round(plan.task.generation_kwargs.max_gen_toks / STATEMENT_TOKENS)))


def expected_steps(plan: Plan, strategy: str, levels: int, all_levels: bool) -> float:
    """Return how many edits a search will make in so many remaining levels."""
    edits = len(editor.draws(0)) if (editor := plan.strategies[strategy]) else 1
    return edits * sum((1 if all_levels else UNFLIPPED_SHARE) ** level for level in range(levels))


def _continuing(size: Size, speed: ModelSpeed) -> float:
    """Return the cost of scoring an example's options or answer after a row, in tokens of that row."""
    cross_attention = CROSS_ATTENTION_SHARE * size.row * max(1, size.sequences) if speed.has_decoder else 0
    return size.following * (1 + speed.output_share) + cross_attention


def _deleted_share(strategy: str) -> float:
    return SELECTED_SHARE if strategy in ("erase", "att-zero") else 0.0


def _count(model: Any) -> int:
    return sum(weights.numel() for weights in model.parameters())


def _fastest(work: Callable[[], Any]) -> float:
    """Return the seconds of the fastest of a few calls, since whatever disturbs a timing slows it."""
    return min(timeit.repeat(work, number=1, repeat=3))
