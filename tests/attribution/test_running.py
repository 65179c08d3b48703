from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from cfbench import UserError, method
from cfbench.attribution.choosing import ChosenMethod, choose_methods
from cfbench.attribution.registry import find_methods
from cfbench.attribution.running import attribute
from cfbench.config.profile import load_profile
from cfbench.config.settings import parse_names
from cfbench.core.text import Content
from cfbench.run.recording import total_cost


@pytest.fixture(scope="module")
def predictor():
    return tiny.predictor("llama")


def choose(text, profile="small"):
    return choose_methods(parse_names([text]), find_methods(), load_profile(profile), tiny.DEMO)


def run(function, predictor, texts, batched=False):
    chosen = ChosenMethod("mine", method("mine", batched=batched)(function).cfbench_method, {}, {})
    found = attribute([(one, chosen) for one in tiny.predictions(predictor, texts)], predictor, seed=0)
    return found, total_cost(found)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda item: 1 / 0, "ZeroDivisionError"),
        (lambda item: [1.0], "shape (1,)"),
        (lambda item: None, "shape ()"),
        (lambda item: [float("nan")] * len(item.units), "not finite"),
        (lambda item: item.scores([[1, 0]]), "keep needs a column"),
    ],
)
def test_a_bad_answer_is_a_failure_with_its_reason(function, error, predictor):
    ((found,), _) = run(function, predictor, tiny.TEXTS[:1])
    assert found.scores is None and error in found.error


def test_one_failure_spares_the_rest_of_its_batch(predictor):
    def picky(items):
        return [item.rng.random(len(item.units)) / (item.fields["text"] != "bad" or None) for item in items]

    found, _ = run(picky, predictor, ["fine", "bad", "good"], batched=True)
    assert [one.scores is None for one in found] == [False, True, False]
    assert found[0].scores == run(picky, predictor, ["fine"], batched=True)[0][0].scores


def test_an_item_gives_scores_gradients_and_counts_their_cost(predictor):
    def mine(item):
        full = item.scores(np.ones(len(item.units)), strategy="mask")
        assert full.argmax() == item.target and not hasattr(item, "label")
        return item.to_units((item.gradient() * item.embeddings).sum(-1)) + torch.rand(1).item()

    (found,), cost = run(mine, predictor, ["A naïve 😀 film."])
    length = len(predictor.encode(Content.of({"text": "A naïve 😀 film."})).row.ids)
    assert (found.error, cost.forward_tokens, cost.backward_tokens) == (None, 2 * length, length)
    assert found.scores == run(mine, predictor, ["A naïve 😀 film."])[0][0].scores


@pytest.mark.parametrize("name", [*tiny.PAPER_METHODS.split(","), "lime"])
def test_scores_depend_on_neither_order_nor_company(name, predictor):
    (chosen,), predictions = choose(name), tiny.predictions(predictor, tiny.TEXTS[:3])
    together = attribute([(one, chosen) for one in predictions[::-1]], predictor, seed=0)[::-1]
    for prediction, found in zip(predictions, together, strict=True):
        alone = attribute([(prediction, chosen)], predictor, seed=0)[0]
        np.testing.assert_allclose(found.scores, alone.scores, atol=1e-3, rtol=1e-3)
        assert (found.forward_tokens, found.backward_tokens) == (alone.forward_tokens, alone.backward_tokens)


def test_the_gradient_methods_share_one_backward_pass_and_each_is_charged_for_it():
    predictor, passes = tiny.predictor("llama"), []
    (prediction,) = tiny.predictions(predictor, tiny.TEXTS[:1])
    predictor.model.register_forward_hook(lambda *_: passes.append(1))
    methods = choose("gradnorm1,gradnorm2,gradinp")
    together = attribute([(prediction, one) for one in methods], predictor, seed=0)
    assert len(passes) == 1
    for one, found in zip(methods, together, strict=True):
        assert found[:5] == attribute([(prediction, one)], predictor, seed=0)[0][:5]
        assert found.backward_tokens == len(prediction.encoded.row.ids)


def test_a_method_that_patches_the_model_neither_gets_nor_leaves_shared_work():
    predictor = tiny.predictor("llama")
    layer, every = predictor.model.model.layers[0].mlp, {}

    def patching(item):
        with layer.register_forward_hook(lambda _, __, output: 3 * output):
            every["found"] = item.scores(np.ones(len(item.units)))
            every["plain"] = tiny.plain_scores(predictor, input_ids=torch.tensor([item.encoded.row.ids]))[0]
            return item.to_units(item.gradient().norm(dim=-1))

    mine = ChosenMethod("mine", method("mine")(patching).cfbench_method, {}, {})
    (prediction,) = tiny.predictions(predictor, tiny.TEXTS[:1])
    (norm,) = choose("gradnorm2")
    first, patched = attribute([(prediction, norm), (prediction, mine)], predictor, seed=0)
    np.testing.assert_allclose(every["found"], every["plain"], atol=1e-4)
    assert patched.scores != first.scores
    assert attribute([(prediction, mine), (prediction, norm)], predictor, seed=0)[1].scores == first.scores


def test_options_come_from_the_command_then_the_profile_then_the_function():
    assert [m.options for m in choose("kernelshap,kernelshap:samples=9", "paper")] == [
        {"samples": n, "extra": 32} for n in (25, 9)
    ]
    assert choose("ig:baseline=pad")[0].options == {"steps": 5, "baseline": "pad"}


def test_only_files_with_methods_are_imported_and_names_must_differ():
    Path("script.py").write_text("raise SystemExit('must not run')")
    source = "from cfbench import method\n@method('{}')\ndef longest(item, power=1.0):\n    return []\n"
    Path("mine.py").write_text(source.format("longest"))
    assert find_methods([Path()])["longest"].options({"power": "2"}) == {"power": 2.0}
    Path("other.py").write_text(source.format("random"))
    with pytest.raises(UserError, match="'random' is in .* and in .*other.py"):
        find_methods([Path()])


def test_hints_for_type_checkers_alone_do_no_harm():
    @method("hinted")
    def hinted(item: "Absent", depth: "int" = 1, **more) -> "absent.Tensor":  # noqa: F821
        return []

    assert hinted.cfbench_method.options({"depth": "2"}) == {"depth": 2}
