"""What the cache lacks for a run. Looking loads no model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from cfbench.attribution.choosing import ChosenMethod
from cfbench.execution.roster import PREDICTOR
from cfbench.pipeline import Run
from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import LEVELS
from cfbench.strategies.search import Trial, search_flips
from cfbench.text import Example
from cfbench.training.recipes import Course

# How far a search goes is known only afterwards. About this share goes on at each level: 3.2 levels in all.
GOES_ON = 0.78


@dataclass
class Survey:
    courses: dict[str, Course] = field(default_factory=dict)  # by the model's label
    sample: dict[str, Example] = field(default_factory=dict)  # by id, as are the examples below
    unpredicted: list[str] = field(default_factory=list)
    unattributed: list[tuple[str, ChosenMethod]] = field(default_factory=list)
    steps: dict[str, dict[str, float]] = field(default_factory=dict)  # expected, by strategy and example

    @property
    def is_done(self) -> bool:
        return not (self.courses or self.unpredicted or self.unattributed or self.steps)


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
    # Searches that have not ended, by strategy, example and the levels behind them.
    going = Counter((label, id_, 0) for id_, _ in found.unattributed for label in plan.strategies)
    for part in run.parts([look for _, look in looks if isinstance(look, Prediction)], len(plan.methods)):
        _survey_part(run, part, found, going)
    for (label, id_, done), searches in going.items():
        levels = sum((1 if plan.settings.all_levels else GOES_ON) ** level for level in range(len(LEVELS) - done))
        steps = found.steps.setdefault(label, {})
        # Methods often agree: seven of them need about three quarters of their steps.
        steps[id_] = steps.get(id_, 0) + levels * searches * len(plan.methods) ** -0.15
    return found


def _survey_part(run: Run, part: list[Prediction], found: Survey, going: Counter[tuple[str, str, int]]) -> None:
    wanted = [(prediction, method) for prediction in part for method in run.plan.methods]
    ranked = []
    # Without its generator an attribution has no key.
    known = iter(run.stored.attributions([pair for pair in wanted if pair[1].aid not in found.courses]))
    for prediction, method in wanted:
        if method.aid in found.courses or (attribution := next(known)) is None:
            found.unattributed.append((prediction.example.id, method))
            going.update((label, prediction.example.id, 0) for label in run.plan.strategies)
        elif ranking := run.ranking(prediction, attribution):
            ranked.append((prediction, ranking))
    all_levels = run.plan.settings.all_levels
    for label in run.plan.strategies:
        if label in found.courses:
            going.update((label, prediction.example.id, 0) for prediction, _ in ranked)
            continue
        trials = [Trial(prediction, ranking, label) for prediction, ranking in ranked]
        for trial, search in zip(trials, search_flips(trials, run.stored.outcomes, all_levels), strict=True):
            if len(search.steps) < len(LEVELS) and (all_levels or search.flipped_at is None):
                going[label, trial.prediction.example.id, len(search.steps)] += 1
