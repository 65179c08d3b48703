from pathlib import Path

import pytest

from cfbench.errors import UserError
from cfbench.results.reading import read_result
from cfbench.submissions.repeating import require_alike

BOARD = Path(__file__).parents[2] / "leaderboard/results/submission/sst2"


@pytest.mark.parametrize(("method", "advice"), [("lime", "Run it again"), ("lime-lm", "kind of processor that ran it")])
def test_other_scores_are_refused_with_advice_that_suits_the_method(method, advice):
    result = read_result(next(BOARD.glob(f"distilbert*/{method}.json")))
    first, *rest = result.records
    require_alike(result, result.records)
    with pytest.raises(UserError, match=f"{first.id} gets other scores.*{advice}"):
        require_alike(result, [first.model_copy(update={"scores": first.scores[::-1]}), *rest])
