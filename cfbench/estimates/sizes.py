"""How long the predictor will find each text, from its tokenizer alone."""

from functools import cached_property
from typing import NamedTuple

from cfbench.models.functions import find_function
from cfbench.models.loading import context_window, empty_model, load_tokenizer
from cfbench.pipeline import Run
from cfbench.predictors.encoding import ClassifierEncoder, Encoder, PromptEncoder
from cfbench.predictors.function import FunctionPredictor
from cfbench.predictors.prompts import build_prompt
from cfbench.predictors.segments import with_units
from cfbench.predictors.source import resolve_source
from cfbench.predictors.truncation import as_taken
from cfbench.text import Example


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
        shots = self._run.roster.training[: plan.predictor.num_fewshot] if plan.predictor.num_fewshot else []
        return PromptEncoder(tokenizer, build_prompt(plan.task, self.source.prompt, tokenizer, shots))
