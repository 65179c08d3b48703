"""How good a strategy's edits are: whether they stay in distribution, and whether an editor heeds its label."""

from collections.abc import Sequence

import numpy as np

from cfbench.names import TOWARD_FOIL, TOWARD_TARGET
from cfbench.results.classic import has_all_levels
from cfbench.results.schema import Fitness, OutOfDistribution, Record, Step
from cfbench.results.statistics import sign_flip_p

THRESHOLD_PERCENTILE = 99
# Nats a token. Guessing evenly among 22,000 tokens costs as much; a working language model pays 3 to 7.
DESTROYED_NLL = 10


def out_of_distribution(records: Sequence[Record], strategy: str) -> OutOfDistribution | None:
    """Over all five levels, since a search that stops at its first flip would leave out the boldest edits."""
    if not all(has_all_levels(record, strategy) for record in records):
        return None
    return _above_threshold(records, [step for record in records for step in record.strategies[strategy].steps])


def fitness(records: Sequence[Record], strategy: str) -> Fitness | None:
    checks = [own for record in records if TOWARD_FOIL in (own := record.strategies[strategy].controls)]
    if not checks:
        return None
    foil, target = (
        np.array([bool(own[way].flipped_at) for own in checks], int) for way in (TOWARD_FOIL, TOWARD_TARGET)
    )
    return Fitness(
        examples=len(checks),
        toward_foil=100 * foil.mean(),
        toward_target=100 * target.mean(),
        p_value=sign_flip_p(foil - target),
        out_of_distribution=_above_threshold(records, [step for own in checks for step in own[TOWARD_FOIL].steps]),
    )


def _above_threshold(records: Sequence[Record], steps: Sequence[Step]) -> OutOfDistribution | None:
    originals = [record.nll for record in records if record.nll is not None]
    edited = [step.nll for step in steps if step.nll is not None]
    if not (originals and edited):
        return None
    median, threshold = np.percentile(originals, [50, THRESHOLD_PERCENTILE])
    return OutOfDistribution(
        percent=100 * sum(nll > threshold for nll in edited) / len(edited),
        edits=len(edited),
        threshold=threshold,
        median_nll=median,
        meaningful=bool(median <= DESTROYED_NLL),
    )
