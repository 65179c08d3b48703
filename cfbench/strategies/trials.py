"""The searches that a plan asks for on an example: each method's own, its controls, and the check of each editor."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cfbench.attribution.choosing import ChosenMethod
from cfbench.digests import keyed_rng
from cfbench.names import ALONE, ORACLE, PLACEBO, REVERSED, TOWARD_FOIL, TOWARD_TARGET
from cfbench.plan import Plan
from cfbench.predictors.predictions import Prediction
from cfbench.strategies.greedy import Seeker, aopc_bounds, oracle
from cfbench.strategies.search import Trial

FITNESS_EXAMPLES = 50  # the first of the sample
BOUNDS = "bounds"
Ranked = tuple[ChosenMethod, list[int] | None]  # a method, and its ranking unless it failed


class Kind(NamedTuple):
    """What a trial is, apart from its example, ranking and strategy."""

    control: str
    wants_nll: bool
    passes_flips: bool


def example_trials(
    plan: Plan, prediction: Prediction, rankings: Sequence[Ranked], strategy: str, is_checked: bool, nll: bool
) -> Iterator[Trial]:
    """`is_checked` says whether it is one of the first examples, and `nll` whether the predictor has likelihoods."""
    for method, ranking in rankings:
        yield from (Trial(prediction, ranking, strategy, *kind) for kind in method_kinds(plan, method, strategy))
    if is_checked and checks_fitness(plan, strategy):
        # The same random units, rewritten toward each label. No method has a say in them, so all share these.
        rng = keyed_rng(plan.settings.seed, prediction.example.id, "fitness")
        shuffled = rng.permutation(len(prediction.encoded.units)).tolist()
        yield Trial(prediction, shuffled, strategy, TOWARD_FOIL, nll)
        yield Trial(prediction, shuffled, strategy, TOWARD_TARGET)


def method_kinds(plan: Plan, method: ChosenMethod, strategy: str) -> list[Kind]:
    """A method's own search, then its controls."""
    is_editor, asked = plan.strategies[strategy] is not None, plan.settings.controls
    controls = {
        PLACEBO: is_editor and PLACEBO in asked,
        REVERSED: REVERSED in asked,
        ALONE: plan.wants_aopc and not is_editor,
    }
    own = Kind("", plan.wants_ood(method), plan.wants_all_levels(method))
    return [own, *(Kind(control, False, control == ALONE) for control, is_wanted in controls.items() if is_wanted)]


def checks_fitness(plan: Plan, strategy: str) -> bool:
    return plan.settings.fitness and plan.strategies[strategy] is not None


def greedy_searches(plan: Plan, strategy: str) -> list[str]:
    wants_bounds = plan.settings.naopc and not plan.strategies[strategy]
    return [ORACLE] * (ORACLE in plan.settings.controls) + [BOUNDS] * wants_bounds


def seeker(plan: Plan, prediction: Prediction, search: str) -> Seeker:
    units = len(prediction.encoded.units)
    return oracle(units) if search == ORACLE else aopc_bounds(units, prediction.probability, plan.settings.beams)
