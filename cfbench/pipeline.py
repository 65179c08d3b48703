"""The one way through: examples, predictor, methods, strategies, records. Each stage runs over all examples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np

from cfbench.attribution.running import Attribution, attribute
from cfbench.console import note
from cfbench.data.examples import describe_exclusions, training_examples
from cfbench.editors.loading import check_editor, load_editor
from cfbench.errors import UserError
from cfbench.models.hardware import check_memory, choose_hardware
from cfbench.models.loading import load_config
from cfbench.plan import Plan
from cfbench.predictors.base import Predictor
from cfbench.predictors.classifier import match_labels
from cfbench.predictors.loading import load_predictor
from cfbench.predictors.predictions import Prediction, predict
from cfbench.predictors.source import resolve_source
from cfbench.results.schema import Cost, Record
from cfbench.strategies.replacing import EditorStrategy, Strategy, TokenStrategy
from cfbench.strategies.search import Trial, search_flips
from cfbench.strategies.selection import rank_units
from cfbench.text import Example, Span


class Run:
    """One plan on its way through the stages: `predict`, `attribute`, then `search`."""

    predictor: Predictor

    def __init__(self, plan: Plan) -> None:
        """Refuses what the machine is too small for, before anything is downloaded."""
        settings = plan.settings
        self.plan = plan
        self.hardware = choose_hardware(settings.device, settings.dtype, settings.batch_size)
        check_memory(self.hardware, plan.predictor, plan.editors)
        self.training = cache(partial(training_examples, plan.task, settings.data_dir))
        self.predictions: list[Prediction] = []
        self.excluded: Counter[str] = Counter()
        # The next two are keyed by the method's label.
        self.records: dict[str, list[Record]] = {}
        self.costs: dict[str, Cost] = {}
        self.strategy_identities: dict[str, dict[str, object]] = {}

    def check(self) -> None:
        """Meet now what would stop the run later: absent training data, and models that don't suit their job."""
        predictor, task = self.plan.predictor, self.plan.task
        trains = any(spec.training for spec in (predictor, *self.plan.editors))
        if trains or predictor.num_fewshot or predictor.calibration_texts:
            self.training()
        source = resolve_source(predictor)
        if source.family == "classifier" and not (predictor.training or source.adapter):
            match_labels(task.labels, load_config(source.model))
        for editor in self.plan.editors:
            check_editor(editor)

    def predict(self, examples: Sequence[Example]) -> None:
        self.predictor = load_predictor(self.plan.predictor, self.plan.task, self.hardware, self.training)
        identity = self.predictor.identity
        style = f", {identity['prompt_style']} prompt" if "prompt_style" in identity else ""
        note(
            f"Predictor: {identity['name']} ({identity['family']}{style}, {identity['dtype']}, {self.hardware.device})"
        )
        self.predictions, self.excluded = predict(self.predictor, examples, self.plan.limit)
        if not self.predictions:
            raise UserError(
                f"The predictor can take none of the texts ({describe_exclusions(self.excluded)}). "
                "Use other texts, or another model."
            )

    def attribute(self) -> None:
        # Editors are downloaded, trained and tried first: if one fails, no attributions are lost with it.
        for editor in self.plan.editors:
            load_editor(editor, self.plan.task, self.hardware, self.training)
        for method in self.plan.methods:
            found, self.costs[method.label] = attribute(method, self.predictor, self.predictions, self.plan.method_seed)
            self.records[method.label] = [self._record(*pair) for pair in zip(self.predictions, found, strict=True)]

    def search(self) -> Iterator[str]:
        """Add one strategy after another to the records, and yield its label when it is done."""
        trials = [
            self._trial(*pair) for own in self.records.values() for pair in zip(self.predictions, own, strict=True)
        ]
        records = [record for own in self.records.values() for record in own]
        # Token strategies first: they are quick, and the attributions are saved with the first that is done.
        for label in sorted(self.plan.strategies, key=lambda label: self.plan.strategies[label] is not None):
            strategy = self._strategy(label)
            self.strategy_identities[label] = strategy.identity
            searches = search_flips(strategy, trials, self.plan.settings.all_levels, f"Searching with {label}")
            del strategy  # one editor in memory at a time
            for record, search in zip(records, searches, strict=True):
                record.strategies[label] = search
            yield label

    def _strategy(self, label: str) -> Strategy:
        if spec := self.plan.strategies[label]:
            return EditorStrategy(load_editor(spec, self.plan.task, self.hardware, self.training), self.predictor)
        return TokenStrategy(label, self.predictor)

    def _trial(self, prediction: Prediction, record: Record) -> Trial:
        if record.scores is None:
            return Trial(prediction, None)
        return Trial(prediction, rank_units(np.array(record.scores), self.plan.settings.seed, record.id))

    def _record(self, prediction: Prediction, attribution: Attribution) -> Record:
        example, labels = prediction.example, self.plan.task.labels
        return Record(
            id=example.id,
            fields=example.fields,
            prompt=prediction.encoded.prompt,
            gold=None if example.label is None else labels[example.label],
            target=labels[prediction.target],
            foil=labels[prediction.foil],
            margin=prediction.margin,
            units=[Span(unit.field, unit.start, unit.end) for unit in prediction.encoded.units],
            scores=None if attribution.scores is None else attribution.scores.tolist(),
            error=attribution.error,
        )
