import made_up
import numpy as np
import pytest
from sklearn.metrics import f1_score

from cfbench.results.metrics import macro_f1, summary_figures


def test_figures_by_hand():
    records = made_up.records([10, 30, 50, None])
    records[3].scores = None
    summary = summary_figures(records, ["no", "yes"])
    figures = summary["results"]["erase"]
    assert (figures.mask_percent, figures.flip_rate) == (35, 75)
    assert figures.flip_curve == {10: 25, 20: 25, 30: 50, 40: 50, 50: 75}
    assert (summary["n"], summary["failures"], summary["accuracy"]) == (4, 1, 0.75)
    assert summary["label_balance"] == {"no": {"gold": 1, "predicted": 0}, "yes": {"gold": 3, "predicted": 4}}


def test_macro_f1_is_scikit_learns():
    gold, predicted = np.random.default_rng(0).choice(list("aaabc"), (2, 50)).tolist()
    assert macro_f1(gold, predicted) == pytest.approx(f1_score(gold, predicted, average="macro"))
    assert macro_f1(gold, ["a"] * 50) == pytest.approx(f1_score(gold, ["a"] * 50, average="macro"))
