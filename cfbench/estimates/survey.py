"""What the cache lacks for a run. Looking loads no model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cfbench.attribution.choosing import ChosenMethod
from cfbench.execution.roster import PREDICTOR
from cfbench.pipeline import Run
from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import LEVELS, Walk
from cfbench.strategies import trials
from cfbench.strategies.search import Trial, search_flips
from cfbench.text import Example
from cfbench.training.recipes import Course

# How far a search goes is known only afterwards. About this share goes on at each level: 3.2 levels in all.
GOES_ON = 0.78


@dataclass
class Survey:
    courses: dict[str, Course] = field(default_factory=dict)  # by the model's label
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
        return not (self.courses or self.unpredicted or self.unattributed or self.strategies)


def survey(run: Run, examples: Sequence[Example]) -> Survey:
    plan, roster = run.plan, run.roster
    found = Survey({label: course for label, course in roster.courses.items() if roster.needs_training(label)})
    roster.check_training_data()
    looks: list[tuple[Example, Prediction | str | None]] = [(example, None) for example in examples[: plan.limit]]
    if examples and PREDICTOR not in found.courses:
        looks = list(run.sample(examples, run.stored))
    found.sample = {example.id: example for example, look in looks if not isinstance(look, str)}
    found.unpredicted = [example.id for example, look in looks if look is None]
    found.unattributed = [(id_, method) for id_ in found.unpredicted for method in plan.methods]
    predictions = [look for _, look in looks if isinstance(look, Prediction)]
    checked = set(list(found.sample)[: trials.FITNESS_EXAMPLES])
    for part in run.parts(predictions, len(plan.methods)):
        ranked = _rankings(run, part, found)
        for label in plan.strategies:
            tried: list[Trial] = []
            for one, own in ranked:
                tried += trials.example_trials(plan, one, own, label, one.example.id in checked, roster.has_likelihoods)
            _survey_searches(run, label, tried, found)
            _survey_greedy(run, label, part, found)
    for label in plan.strategies:
        kinds = {method.label: trials.method_kinds(plan, method, label) for method in plan.methods}
        for id_, method in found.unattributed:
            for kind in kinds[method.label]:
                steps = levels_to_come(len(LEVELS), kind.passes_flips) * _distinct(run)
                found.add_steps(label, id_, steps, kind.wants_nll)
        for id_ in found.unpredicted:
            found.add_steps(label, id_, 2 * (id_ in checked and trials.checks_fitness(plan, label)))
            found.unsought += [(search, label, id_) for search in trials.greedy_searches(plan, label)]
    return found


def _rankings(run: Run, part: list[Prediction], found: Survey) -> list[tuple[Prediction, list[trials.Ranked]]]:
    wanted = [(prediction, method) for prediction in part for method in run.plan.methods]
    rankings: dict[str, list[trials.Ranked]] = {prediction.example.id: [] for prediction in part}
    # Without its generator an attribution has no key.
    known = iter(run.stored.attributions([pair for pair in wanted if pair[1].aid not in found.courses]))
    for prediction, method in wanted:
        if method.aid in found.courses or (attribution := next(known)) is None:
            found.unattributed.append((prediction.example.id, method))
        elif ranking := run.ranking(prediction, attribution):
            rankings[prediction.example.id].append((method, ranking))
    return list(zip(part, rankings.values(), strict=True))


def _survey_searches(run: Run, label: str, tried: list[Trial], found: Survey) -> None:
    walks = [Walk()] * len(tried) if label in found.courses else search_flips(tried, run.stored.outcomes)
    for trial, walk in zip(tried, walks, strict=True):
        if trial.passes_flips or walk.flipped_at is None:
            levels = levels_to_come(len(trial.levels) - len(walk.steps), trial.passes_flips)
            found.add_steps(label, trial.prediction.example.id, levels * _distinct(run), trial.wants_nll)


def _survey_greedy(run: Run, label: str, part: list[Prediction], found: Survey) -> None:
    for search in trials.greedy_searches(run.plan, label):
        for one in part:
            if label in found.courses or run.greedy(search, label, [one], run.stored) == [None]:
                found.unsought.append((search, label, one.example.id))


def levels_to_come(levels: int, passes_flips: bool) -> float:
    return sum((1 if passes_flips else GOES_ON) ** level for level in range(levels))


def _distinct(run: Run) -> float:
    """Methods often agree: seven of them need about three quarters of their steps."""
    return len(run.plan.methods) ** -0.15
