import numpy as np
import pytest

from benchmarks.agreement import agreement

EXACT = [[3.0, 0.0], [4.0]]  # of length 5 as one vector
ROUNDED = [[3.0, 1.0], [4.0]]  # off by a fifth


def test_in_float32_scores_must_agree_to_a_thousandth_of_each_examples_largest():
    assert agreement(EXACT, [[3.0, 0.0015], [4.0]]) == (True, "5e-04")
    assert agreement(EXACT, [[3.0, 0.006], [4.0]]) == (False, "2e-03")


def test_in_half_precision_the_others_own_error_is_the_measure():
    own = [[3.0, -1.0], [4.0]]  # as near to the truth as theirs, and two thirds of the largest score from theirs
    assert agreement(own, ROUNDED, EXACT) == (True, "20.0% / 20.0%")
    assert agreement(own, [[3.0, 0.1], [4.0]], EXACT) == (False, "20.0% / 2.0%")


@pytest.mark.parametrize("own", [[[0.0, 0.0], [0.0]], [[-3.0, 0.0], [-4.0]], [[np.nan, 0.0], [4.0]]])
@pytest.mark.parametrize("theirs", [ROUNDED, [[3.0, 9.0], [4.0]]])
def test_no_amount_of_rounding_excuses_wrong_scores(own, theirs):
    assert not agreement(own, theirs, EXACT).holds
