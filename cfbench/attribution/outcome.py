"""What a method made of one example."""

from collections.abc import Sequence
from typing import NamedTuple

from cfbench.results.schema import Cost

MODEL_CHANGED = "it left the model changed"


class Attribution(NamedTuple):
    scores: list[float] | None
    error: str | None
    raised: bool  # an exception may have a passing cause, so it is never stored
    forward_tokens: int
    backward_tokens: int
    seconds: float
    generator_tokens: int = 0
    replacements: Sequence[str] = ()  # the token strategies that the method itself used

    @property
    def changed_the_model(self) -> bool:
        return bool(self.error and self.error.startswith(MODEL_CHANGED))


def total_cost(attributions: Sequence[Attribution]) -> Cost:
    return Cost(
        forward_tokens=sum(one.forward_tokens for one in attributions),
        backward_tokens=sum(one.backward_tokens for one in attributions),
        generator_tokens=sum(one.generator_tokens for one in attributions),
        seconds=sum(one.seconds for one in attributions),
    )
