"""The one way through: examples, predictor, methods, strategies, records. Each stage runs over all examples."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from cfbench.attribution.choosing import ChosenMethod
from cfbench.attribution.running import Attribution
from cfbench.core.cache import Cache
from cfbench.core.console import note, progress, warn
from cfbench.core.errors import UserError
from cfbench.core.limits import chunked
from cfbench.core.selection import LEVELS, rank_units
from cfbench.core.text import Example, Span, units_touching
from cfbench.data.examples import describe_exclusions
from cfbench.data.planting import planted_spans
from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import ORACLE, Planted, Record, Search, Trajectory
from cfbench.run import greedy
from cfbench.run import search as flip_search
from cfbench.run.executor import Advance, CachedExecutor
from cfbench.run.greedy import seek
from cfbench.run.model_manager import ModelManager
from cfbench.run.plan import Plan
from cfbench.run.search import Trial, search_flips
from cfbench.run.worker import Worker


class Run:
    """One plan on its way through the stages: `predict`, `attribute`, `search`, then `records`.

    The searches fill the cache a part of the sample at a time, and a method's records are read back from there. So
    memory never holds more than one method's steps.
    """

    def __init__(self, plan: Plan, worker: Worker) -> None:
        self.plan, self.hardware, self.processes = plan, worker.hardware, worker.processes
        work = Cache()
        self.manager = ModelManager(plan, worker, work)
        self.executor = CachedExecutor(plan, worker, self.manager, work)
        self.stored = CachedExecutor(plan, worker, self.manager, work, computes=False)
        self.predictions: list[Prediction] = []
        self.excluded: Counter[str] = Counter()
        self.attributions: dict[tuple[str, str], Attribution] = {}  # by example and method
        self._sought: dict[tuple[str, str], dict[str, Any]] = {}  # by greedy search and strategy, then by example

    def narrow(self, methods: Sequence[ChosenMethod], limit: int) -> None:
        """From now on it has only these of its methods, and a sample of this size."""
        self.plan = replace(self.plan, methods=list(methods), settings=replace(self.plan.settings, limit=limit))
        self._sought.clear()
        for name in ("_checked", "_own_nlls"):
            vars(self).pop(name, None)

    def sample(
        self, examples: Sequence[Example], executor: CachedExecutor
    ) -> Iterator[tuple[Example, Prediction | str | None]]:
        """Examples with their predictions, until `limit` of them were not turned away."""
        start, wanted = 0, self.plan.limit
        while part := examples[start : start + wanted]:
            found = executor.predictions(part)
            yield from zip(part, found, strict=True)
            start, wanted = start + wanted, sum(isinstance(one, str) for one in found)

    def predict(self, examples: Sequence[Example]) -> None:
        identity = self.manager.predictor["identity"]
        style = f", {identity['prompt_style']} prompt" if "prompt_style" in identity else ""
        how = "" if identity["family"] == "function" else f"{style}, {identity['dtype']}, {self.hardware.device}"
        if not self.predictions:
            note(f"Predictor: {identity['name']} ({identity['family']}{how})")
        found = [one for _, one in self.sample(examples, self.executor)]
        self.predictions = [one for one in found if isinstance(one, Prediction)]
        self.excluded = Counter(one for one in found if isinstance(one, str))
        if not self.predictions:
            raise UserError(
                f"The predictor can take none of the texts ({describe_exclusions(self.excluded)}). "
                "Use other texts, or another model."
            )

    def attribute(self) -> None:
        if (lone := sum(len(one.encoded.units) == 1 for one in self.predictions)) > len(self.predictions) / 2:
            warn(
                f"{lone} of {len(self.predictions)} texts are a single {self.plan.settings.unit}, on which all methods "
                "score the same. Use a smaller --unit, or longer texts."
            )
        for label in self.plan.generators:
            self.manager.folder(label)
        # Like lengths need little padding, and make jobs that end together.
        by_length = sorted(self.predictions, key=lambda prediction: len(prediction.encoded.row.ids))
        wanted = [(prediction, method) for prediction in by_length for method in self.plan.methods]
        with progress("Attributing") as advance:
            for (prediction, method), found in zip(wanted, self.executor.attributions(wanted, advance), strict=True):
                assert found is not None
                self.attributions[prediction.example.id, method.label] = found
        for method in self.plan.methods:
            # It fails on every example, so that the result doesn't depend on the order in which they were computed.
            if fault := next((one for one in self.attributions_of(method) if one.changed_the_model), None):
                self.attributions |= {(one.example.id, method.label): fault for one in self.predictions}
            if errors := [one.error for one in self.attributions_of(method) if one.error]:
                warn(f"{method.label} failed on {len(errors)} of {len(by_length)} examples, first with: {errors[0]}")

    def attributions_of(self, method: ChosenMethod) -> list[Attribution]:
        return [self.attributions[prediction.example.id, method.label] for prediction in self.predictions]

    def search(self, labels: Sequence[str]) -> None:
        """The token strategies go together, since their rows begin alike. Then one editor after another."""
        tokens = [label for label in labels if not self.plan.strategies[label]]
        for together in filter(None, [tokens, *([label] for label in labels if label not in tokens)]):
            if together is not tokens:
                self.manager.folder(together[0])
            with progress(f"Searching with {', '.join(together)}") as advance:
                for part in self.parts(self.predictions, len(self.plan.methods) * len(together)):
                    a_level = partial(_scaled, advance, len(part) / len(self.predictions) / len(LEVELS))
                    attempt = partial(self.executor.outcomes, advance=a_level)
                    search_flips(self._trials(part, self.plan.methods, together), attempt)
            for label in together:
                for search in greedy.greedy_searches(self.plan, label):
                    self._greedy(search, label)

    def records(self, method: ChosenMethod) -> list[Record]:
        records = {prediction.example.id: self._record(prediction, method) for prediction in self.predictions}
        for label in sorted(self.plan.strategies, key=lambda label: self.plan.strategies[label] is not None):
            walks: defaultdict[str, dict[str, Trajectory]] = defaultdict(dict)  # by example and control
            for part in self.parts(self.predictions):
                tried = self._trials(part, [method], [label])
                for trial, walk in zip(tried, search_flips(tried, self.executor.outcomes), strict=True):
                    walks[trial.prediction.example.id][trial.control] = walk
            sought = {search: self._greedy(search, label) for search in greedy.greedy_searches(self.plan, label)}
            for id_, controls in walks.items():
                own = controls.pop("")
                controls |= {ORACLE: sought[ORACLE][id_]} if ORACLE in sought else {}
                bounds = sought.get(greedy.BOUNDS, {}).get(id_)
                records[id_].strategies[label] = Search(**dict(own), controls=controls, bounds=bounds)
        return list(records.values())

    def greedy(self, search: str, label: str, part: Sequence[Prediction], executor: CachedExecutor) -> list[Any]:
        return seek([(one, label, greedy.seeker(self.plan, one, search)) for one in part], executor.outcomes)

    def _greedy(self, search: str, label: str) -> dict[str, Any]:
        """It is the same for all methods, and small enough to keep."""
        if (search, label) not in self._sought:
            found = self._sought[search, label] = {}
            with progress(f"Seeking the {search} under {label}") as advance:
                for part in chunked(
                    self.predictions, lambda one: len(one.encoded.units) ** 2, self.executor.job_tokens // 4
                ):
                    answers = self.greedy(search, label, part, self.executor)
                    found.update(zip((one.example.id for one in part), answers, strict=True))
                    advance(len(part) / len(self.predictions))
        return self._sought[search, label]

    def strategy_identity(self, label: str) -> dict[str, Any]:
        if self.plan.strategies[label]:
            return self.manager.writer_identity(label)
        rule = self.manager.predictor["identity"]["stand_ins"].get(label)
        return {"kind": label} | ({"stand_in": rule} if rule else {})

    def parts(self, predictions: Sequence[Prediction], searches: int = 1) -> Iterator[list[Prediction]]:
        """Few enough to hold the steps of so many searches on each, and enough to make several jobs a level."""
        return chunked(
            predictions, lambda prediction: searches * len(prediction.encoded.units), 4 * self.executor.job_tokens
        )

    def ranking(self, prediction: Prediction, attribution: Attribution) -> list[int] | None:
        if attribution.scores is None:
            return None
        return rank_units(np.array(attribution.scores), self.plan.settings.seed, prediction.example.id)

    def _trials(self, part: list[Prediction], methods: Sequence[ChosenMethod], labels: Sequence[str]) -> list[Trial]:
        """An example's trials lie together, so that they meet in one job."""
        found: list[Trial] = []
        for one in part:
            rankings = [
                (method, self.ranking(one, self.attributions[one.example.id, method.label])) for method in methods
            ]
            is_checked, nll = one.example.id in self._checked, self.manager.has_likelihoods
            for label in labels:
                found += flip_search.example_trials(self.plan, one, rankings, label, is_checked, nll)
        return found

    @cached_property
    def _checked(self) -> set[str]:
        return {one.example.id for one in self.predictions[: flip_search.FITNESS_EXAMPLES]}

    @cached_property
    def _own_nlls(self) -> dict[str, float | None]:
        plan = self.plan
        if not ((plan.measures_ood or (plan.settings.fitness and plan.editors)) and self.manager.has_likelihoods):
            return {}
        ids = [one.example.id for one in self.predictions]
        return dict(zip(ids, self.executor.own_likelihoods(self.predictions), strict=True))

    def _record(self, prediction: Prediction, method: ChosenMethod) -> Record:
        example, labels = prediction.example, self.plan.task.labels
        attribution = self.attributions[example.id, method.label]
        planted = None
        if example.own_label is not None:
            units = units_touching(prediction.encoded.units, planted_spans(example.fields))
            planted = Planted(units=units, own_label=labels[example.own_label])
        return Record(
            id=example.id,
            fields=prediction.encoded.fields,
            prompt=prediction.encoded.prompt,
            gold=None if example.label is None else labels[example.label],
            target=labels[prediction.target],
            foil=labels[prediction.foil],
            margin=prediction.margin,
            probability=prediction.probability,
            nll=self._own_nlls.get(example.id),
            planted=planted,
            units=[Span(unit.field, unit.start, unit.end) for unit in prediction.encoded.units],
            scores=attribution.scores,
            error=attribution.error,
        )


def _scaled(advance: Advance, factor: float, share: float) -> None:
    advance(factor * share)
