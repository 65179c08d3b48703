"""The searches that a plan asks for on an example: each method's own, its controls, and the check of each editor."""

from collections.abc import Iterator, Sequence

from cfbench.digests import keyed_rng
from cfbench.names import ALONE, ORACLE, PLACEBO, REVERSED, TOWARD_FOIL, TOWARD_TARGET
from cfbench.plan import Plan
from cfbench.predictors.predictions import Prediction
from cfbench.strategies.greedy import Seeker, aopc_bounds, oracle
from cfbench.strategies.search import Trial

FITNESS_EXAMPLES = 50  # the first of the sample
BOUNDS = "bounds"


def example_trials(
    plan: Plan, prediction: Prediction, rankings: Sequence[list[int] | None], strategy: str, is_checked: bool, nll: bool
) -> Iterator[Trial]:
    """`is_checked` says whether it is one of the first examples, and `nll` whether the predictor has likelihoods."""
    for ranking in rankings:
        yield Trial(prediction, ranking, strategy, wants_nll=plan.settings.ood)
        yield from (Trial(prediction, ranking, strategy, control) for control in method_controls(plan, strategy))
    if is_checked and checks_fitness(plan, strategy):
        # The same random units, rewritten toward each label. No method has a say in them, so all share these.
        rng = keyed_rng(plan.settings.seed, prediction.example.id, "fitness")
        shuffled = rng.permutation(len(prediction.encoded.units)).tolist()
        yield Trial(prediction, shuffled, strategy, TOWARD_FOIL, nll)
        yield Trial(prediction, shuffled, strategy, TOWARD_TARGET)


def method_controls(plan: Plan, strategy: str) -> list[str]:
    settings = plan.settings
    if plan.strategies[strategy]:
        return [control for control in (PLACEBO, REVERSED) if control in settings.controls]
    return [REVERSED] * (REVERSED in settings.controls) + [ALONE] * plan.wants_aopc


def checks_fitness(plan: Plan, strategy: str) -> bool:
    return plan.settings.fitness and plan.strategies[strategy] is not None


def greedy_searches(plan: Plan, strategy: str) -> list[str]:
    wants_bounds = plan.settings.naopc and not plan.strategies[strategy]
    return [ORACLE] * (ORACLE in plan.settings.controls) + [BOUNDS] * wants_bounds


def seeker(plan: Plan, prediction: Prediction, search: str) -> Seeker:
    units = len(prediction.encoded.units)
    return oracle(units) if search == ORACLE else aopc_bounds(units, prediction.probability, plan.settings.beams)
