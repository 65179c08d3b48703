"""Answers from the cache. What it lacks is cut into jobs for the processes, and stored as each job ends."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from cfbench.attribution.choosing import ChosenMethod
from cfbench.attribution.running import Attribution
from cfbench.attribution.score_files import Explained
from cfbench.core.cache import Cache, CacheEntry
from cfbench.core.limits import chunked
from cfbench.core.text import Example, Fields
from cfbench.editors.base import EditRequest
from cfbench.predictors.predictions import Prediction, read_prediction
from cfbench.run import cache_keys
from cfbench.run.model_manager import PREDICTOR, ModelManager
from cfbench.run.plan import Plan
from cfbench.run.search import Outcome, Selection, outcome, shown_fields
from cfbench.run.worker import Worker

# Tokens asked for in one job: seconds of work, which is all that a crash can lose. Jobs don't depend on the number of
# processes, so neither do the batches inside them.
JOB_TOKENS = {"cpu": 32_768, "mps": 131_072, "cuda": 524_288}
EDIT_PASSES = 16  # what an edit counts for, in passes over its text
FEWEST_PASSES = 16  # what an attribution counts for at least, since its gradients are held to the job's end
Advance = Callable[[float], None]


class Request(NamedTuple):
    key: str
    name: str  # of the method or strategy
    question: Any
    tokens: int
    group: Any = None  # neighbours of one group share work, and stay in one job
    resource: str | None = None  # what must be loaded beside the model


class CachedExecutor:
    """With `computes` off it only looks, and answers None for what is missing."""

    def __init__(self, plan: Plan, worker: Worker, manager: ModelManager, work: Cache, computes: bool = True) -> None:
        self._worker, self._manager, self._cache, self._computes = worker, manager, work, computes
        self._plan = plan
        self.job_tokens = JOB_TOKENS[worker.hardware.device.type]

    def predictions(self, examples: Sequence[Example]) -> list[Prediction | str | None]:
        """A string says why the predictor can't take the example."""
        predictor = self._manager.key(PREDICTOR)
        asks = [
            Request(cache_keys.prediction_key(predictor, e.fields), "", e, sum(map(len, e.fields.values())))
            for e in examples
        ]
        looks = self.obtain("prediction", asks, PREDICTOR, Worker.predict)
        return [
            look and read_prediction(example, look, self._plan.settings.unit)
            for example, look in zip(examples, looks, strict=True)
        ]

    def attributions(
        self, wanted: Sequence[tuple[Prediction, ChosenMethod]], advance: Advance | None = None
    ) -> list[Attribution | None]:
        """Those of files come first, since they can be refused."""
        read: dict[int, Attribution | None] = {}
        for method in {method.label: method for _, method in wanted if method.file}.values():
            numbers = [i for i, (_, own) in enumerate(wanted) if own is method]
            read.update(zip(numbers, self._from_file(method, [wanted[i][0] for i in numbers]), strict=True))
        computed = iter(self._computed([pair for i, pair in enumerate(wanted) if i not in read], advance))
        return [read[i] if i in read else next(computed) for i in range(len(wanted))]

    def _from_file(self, method: ChosenMethod, predictions: Sequence[Prediction]) -> list[Attribution | None]:
        assert method.file
        labels = self._plan.task.labels
        examples = [
            Explained(example.id, encoded.fields, encoded.units, labels[target], labels[foil])
            for example, encoded, target, foil, _ in predictions
        ]
        if self._computes:  # a look at the cache sees only a part of the sample at a time
            method.file.require(examples)
        return [
            Attribution(*method.file.unit_scores(one), False, 0, 0, 0.0) if one.id in method.file.rows else None
            for one in examples
        ]

    def _computed(
        self, wanted: Sequence[tuple[Prediction, ChosenMethod]], advance: Advance | None
    ) -> list[Attribution | None]:
        asks = []
        for prediction, method in wanted:
            id_, encoded = prediction.example.id, prediction.encoded
            rows = method.rows(len(encoded.units))
            tokens = max(rows, FEWEST_PASSES // len(self._plan.methods), 1) * len(encoded.row.ids)
            asks.append(
                Request(
                    self.key(prediction, method),
                    method.method.name,
                    (prediction, method.label),
                    tokens,
                    id_,
                    method.resource,
                )
            )
        found = self.obtain("attribution", asks, PREDICTOR, Worker.attribute, advance)
        return [value and Attribution(*value) for value in found]

    def key(self, prediction: Prediction, method: ChosenMethod) -> str:
        """Of the attribution."""
        resource = [self._manager.key(method.resource)] if method.resource else []
        predictor, seed = self._manager.key(PREDICTOR), self._plan.method_seed
        return cache_keys.attribution_key(predictor, self._name(prediction), method, seed, *resource)

    def _name(self, prediction: Prediction) -> str:
        return cache_keys.example_name(prediction.example.id, prediction.encoded.units, self._plan.settings.unit)

    def outcomes(self, selections: Sequence[Selection], advance: Advance | None = None) -> list[Outcome | None]:
        predictor = self._manager.key(PREDICTOR)
        edits = self.edits(selections, advance)
        asks = {}
        for i, selection in enumerate(selections):
            prediction, units, strategy, *_ = selection
            id_, tokens = self._name(prediction), len(prediction.encoded.row.ids)
            if not self._plan.strategies[strategy]:
                asks[i] = Request(
                    cache_keys.token_verdict_key(predictor, id_, strategy, units), strategy, selection, tokens
                )
            elif i in edits:
                asks[i] = Request(cache_keys.text_verdict_key(predictor, edits[i]), strategy, edits[i], tokens)
        verdicts = self.obtain("verdict", list(asks.values()), PREDICTOR, Worker.judge, None if edits else advance)
        measured = [i for i in asks if selections[i].wants_nll]
        nlls = dict(zip(measured, self._likelihoods([asks[i] for i in measured]), strict=True))
        found: list[Outcome | None] = [None] * len(selections)
        for i, scores in zip(asks, verdicts, strict=True):
            if scores is not None and (nll := nlls.get(i, [])) is not None:
                spellings = self._manager.predictor["spellings"] if self._computes else {}
                fields = edits[i] if i in edits else shown_fields(selections[i], spellings)
                found[i] = outcome(selections[i], fields, scores, is_edit=i in edits, nll=nll[0] if nll else None)
        return found

    def own_likelihoods(self, predictions: Sequence[Prediction]) -> list[float | None]:
        """Of the unedited texts."""
        predictor = self._manager.key(PREDICTOR)
        texts = [(one.encoded.fields, len(one.encoded.row.ids)) for one in predictions]
        asks = [Request(cache_keys.text_verdict_key(predictor, fields), "", fields, tokens) for fields, tokens in texts]
        return [nll[0] if nll else None for nll in self._likelihoods(asks)]

    def _likelihoods(self, verdicts: list[Request]) -> list[list[float] | None]:
        asks = [ask._replace(key=cache_keys.key("likelihood", ask.key)) for ask in verdicts]
        return self.obtain("likelihood", asks, PREDICTOR, Worker.likelihoods)

    def edits(self, selections: Sequence[Selection], advance: Advance | None) -> dict[int, Fields]:
        """By the selection's number. The editors take turns, so that only one is in memory."""
        edits = {}
        for label in [label for label, spec in self._plan.strategies.items() if spec]:
            asks = {i: self._edit_ask(one) for i, one in enumerate(selections) if one.strategy == label}
            found = self.obtain("edit", list(asks.values()), label, Worker.edit, advance)
            for i, edit in zip(asks, found, strict=True):
                if edit is not None:  # the texts may have come from a task that calls its fields otherwise
                    edits[i] = dict(zip(selections[i].prediction.encoded.fields, edit.values(), strict=True))
        return edits

    def _edit_ask(self, selection: Selection) -> Request:
        (_, encoded, target, foil, _), units, label, is_placebo, _ = selection
        selected = [encoded.units[unit] for unit in units]
        labels = (target, foil) if is_placebo else (foil, target)
        key = cache_keys.edit_key(self._manager.key(label), encoded.fields, selected, *labels)
        return Request(
            key, label, EditRequest(encoded.fields, selected, *labels), EDIT_PASSES * len(encoded.text_tokens)
        )

    def obtain(
        self, kind: str, asks: list[Request], model: str, function: Callable[..., Any], advance: Advance | None = None
    ) -> list[Any]:
        """Each ask's value. `advance` is told each job's share of what was missing."""
        distinct = {ask.key: ask for ask in asks}
        found = self._cache.get(distinct)
        missing = [ask for key, ask in distinct.items() if key not in found]
        if missing and self._computes:
            for label in (model, *dict.fromkeys(ask.resource for ask in missing if ask.resource)):
                self._manager.load(label)
            groups = [list(group) for _, group in groupby(missing, lambda ask: ask.group or ask.key)]
            jobs = [[ask for group in job for ask in group] for job in chunked(groups, _tokens, self.job_tokens)]
            questions = [([ask.question for ask in job],) for job in jobs]
            total = _tokens(missing)
            for job, values in zip(jobs, self._worker.processes.map(self._worker, function, questions), strict=True):
                task = self._plan.task.task
                entries = [
                    CacheEntry(ask.key, kind, task, ask.name, value) for ask, value in zip(job, values, strict=True)
                ]
                found |= {entry.key: entry.value for entry in entries}
                found |= self._cache.put(entry for entry in entries if not getattr(entry.value, "raised", False))
                if advance:
                    advance(_tokens(job) / total)
        return [found.get(ask.key) for ask in asks]


def _tokens(asks: list[Request]) -> int:
    return sum(ask.tokens for ask in asks)
