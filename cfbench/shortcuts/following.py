"""Whether a predictor follows the planted rule. Only then are the planted words the truly important ones."""

from collections.abc import Sequence

from cfbench.console import note, warn
from cfbench.execution.supply import Supply
from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import RULE_CASES, RULE_THRESHOLD, RuleCheck
from cfbench.shortcuts.planting import planted_spans, without
from cfbench.text import Example


def check_rule(rule: str, examples: Sequence[Example], supply: Supply) -> RuleCheck:
    """On test texts, which no model was trained on."""
    cases = [one for one in supply.predictions(examples[:RULE_CASES]) if isinstance(one, Prediction)]
    followed = 100 * sum(one.target == one.example.label for one in cases) / len(cases)
    check = RuleCheck(rule=rule, cases=len(cases), followed=followed, lone_ignored=_lone_ignored(cases, supply))
    note(f"The predictor follows the planted rule on {followed:.1f}% of {len(cases)} held-out texts.")
    if followed < RULE_THRESHOLD:
        warn(
            f"That is below {RULE_THRESHOLD}%, so the planted words are not known to be the important ones. "
            "Train it for more steps, in a profile of your own."
        )
    return check


def _lone_ignored(cases: list[Prediction], supply: Supply) -> float | None:
    """How often one word of a pair leaves the text's own prediction alone. Otherwise it would be a rule by itself."""
    variants = []
    for i, fields in enumerate(one.example.fields for one in cases):
        if len(spans := planted_spans(fields)) > 1:
            variants += [Example(without(fields, [spans[i % 2]])), Example(without(fields, spans))]
    targets = [one.target if isinstance(one, Prediction) else None for one in supply.predictions(variants)]
    same = [lone == plain for lone, plain in zip(targets[::2], targets[1::2], strict=True)]
    return 100 * sum(same) / len(same) if same else None
