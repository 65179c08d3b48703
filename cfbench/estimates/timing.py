"""From missing work to seconds. benchmarks/estimates.py checks the result."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cfbench.attribution.choosing import ChosenMethod
from cfbench.config.profile import EditorSpec, PredictorSpec
from cfbench.estimates.rates import LAYER_SECONDS, Speed, speed_of, speed_of_function
from cfbench.estimates.sizes import Ruler, Size
from cfbench.estimates.survey import Survey, levels_to_come
from cfbench.execution.supply import EDIT_PASSES
from cfbench.models.loading import load_tokenizer
from cfbench.names import ORACLE
from cfbench.pipeline import Run
from cfbench.results.schema import LEVELS, RULE_CASES
from cfbench.strategies.greedy import tries
from cfbench.training.checkpoints import steps_done
from cfbench.training.recipes import Course, step_count

# Python's part, in seconds, which is what counts on a GPU and for tiny models.
AN_ASKED_TOKEN, AN_ATTRIBUTION, A_STEP, AN_EDITED_UNIT = 4e-7, 5e-4, 3e-4, 6e-5
A_LOAD, A_LOADED_PARAMETER = 1.0, 5e-9
AN_UPDATED_PARAMETER = {"cpu": 6e-9, "mps": 5e-10, "cuda": 2e-11}
SELECTED = 0.25  # the share of the units that an average step replaces
DISTINCT_FILLS = 0.85  # a generator's passes that no other sample shares
CUE_TOKENS = 10
TEXTS_MEASURED = 64  # of the training split


class Line(NamedTuple):
    stage: str
    amount: str
    seconds: float | None  # None where it can't be known


class Timing:
    def __init__(self, run: Run, missing: Survey) -> None:
        self._run, self._missing = run, missing
        needed = {*missing.strategies, *missing.courses, *(method.aid for _, method in missing.unattributed)}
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
        for label, course in missing.courses.items():
            if label in missing.trained_earlier:
                continue
            steps = step_count(course.training, len(course.examples)) - steps_done(course.checkpoint)
            amount = f"{'at most ' * bool(course.training.early_stopping)}{steps:,} steps"
            yield Line(f"train {label.lstrip(':') or 'the predictor'}", amount, steps * self._step(label, course))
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
        return seconds / len(self.sizes) / self._run.team.size

    def _tries(self, search: str, id_: str) -> float:
        """An oracle mostly ends within its first level. The four beam searches share their first rounds."""
        units = self.sizes[id_].units
        return tries(units, 1) if search == ORACLE else 3.2 * self._run.plan.settings.beams * tries(units)

    def _busy(self, tokens: float) -> int:
        """How many processes get a job where so many tokens are asked for at once."""
        return min(self._run.team.size, 1 + int(tokens // self._run.supply.job_tokens))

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
        if method.aid in self.writers:
            fills, row = passes.fills * size.text / max(1, size.units), size.text + 3
            scoring += self.writers[method.aid].seconds(DISTINCT_FILLS * fills * row, row, fills)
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

    def _step(self, label: str, course: Course) -> float:
        speed, spec = self.writers.get(label) or self.predictor, course.spec
        examples = course.examples[:TEXTS_MEASURED]
        if not isinstance(spec, PredictorSpec):
            tokenizer = load_tokenizer(spec.model)
            texts = [text for example in examples for text in example.fields.values()]
            text = float(np.minimum([len(tokenizer.tokenize(text)) for text in texts], spec.window).mean())
            tokens, outputs = (2 * text + 4, text + 1) if spec.kind == "causal" else (text + 4, 0.28 * text)
            tokens += text * (len(examples[0].fields) - 1)
        else:
            tokens, outputs = float(np.mean([self.ruler.size(example).row for example in examples])), 1
        rows = course.training.batch_size / self._run.team.size
        forward = speed.seconds(rows * tokens, tokens, rows * outputs, gradients=True)
        passes = (2.4 if course.training.lora else 3.3) * forward
        learning = 0 if course.training.lora else speed.body if course.training.freeze_embeddings else speed.parameters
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
