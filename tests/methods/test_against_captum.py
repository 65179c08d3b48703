"""The paper's methods against Captum and plain arithmetic, on both model families."""

from itertools import combinations
from math import factorial

import numpy as np
import pytest
import tiny
import torch
from captum.attr import FeatureAblation, InputXGradient, IntegratedGradients, Saliency

from cfbench.methods.erasure import erasure
from cfbench.methods.gradients import gradinp, gradnorm1, gradnorm2
from cfbench.methods.integrated_gradients import ig, integrated_gradients
from cfbench.methods.kernelshap import design, kernelshap, regress, sampled_coalitions, shapley_values

TASK = tiny.DEMO.model_copy(update={"doc_to_choice": ["negative", "positive", "film"]})
TEXTS = ["A naïve 😀 film.", *tiny.TEXTS[:2]]
EIGHT_UNITS = "A film is a story of the film"


@pytest.fixture(scope="module", params=["llama", "gemma2", "gpt2", "bert", "xlm-roberta"])
def predictor(request):
    return tiny.predictor(request.param, task=TASK)


def embedded(item):
    return item.predictor.model.get_input_embeddings()(torch.tensor([item.encoded.row.ids])).requires_grad_()


def summed(item, by_position):
    return np.array([by_position[positions].sum().item() for positions in item.encoded.unit_tokens])


def log_probabilities(item, embeddings):
    return tiny.plain_scores(item.predictor, inputs_embeds=embeddings).log_softmax(-1)


def contrast(target, foil):
    return target / np.linalg.norm(target) - foil / np.linalg.norm(foil)


def test_gradient_methods_equal_captums(predictor):
    items = tiny.items(predictor, TEXTS)
    for item, *found in zip(items, gradnorm1(items), gradnorm2(items), gradinp(items), strict=True):

        def margin(embeddings, item=item):
            scores = tiny.plain_scores(predictor, inputs_embeds=embeddings)
            return scores[:, item.target] - scores[:, item.foil]

        saliency = Saliency(margin).attribute(embedded(item))[0]
        product = InputXGradient(margin).attribute(embedded(item))[0]
        for ours, theirs in zip(found, [saliency.sum(-1), saliency.norm(dim=-1), product.sum(-1)], strict=True):
            np.testing.assert_allclose(ours, summed(item, theirs), atol=1e-4, rtol=1e-3)


def test_erasure_equals_captums_ablation_of_the_attention_mask(predictor):
    items = tiny.items(predictor, TEXTS)
    for item, ours in zip(items, erasure(items), strict=True):
        ids = torch.tensor([item.encoded.row.ids])

        def lead(mask, item=item, ids=ids):
            p = tiny.plain_scores(predictor, input_ids=ids, attention_mask=mask.long()).double().softmax(-1)
            return p[:, item.target] - p[:, item.foil]

        groups = torch.zeros_like(ids)
        for number, positions in enumerate(item.encoded.unit_tokens, start=1):
            groups[0, positions] = number
        theirs = FeatureAblation(lead).attribute(torch.ones(ids.shape), baselines=0, feature_mask=groups)[0]
        np.testing.assert_allclose(ours, [theirs[positions[0]] for positions in item.encoded.unit_tokens], atol=1e-5)


def test_erasure_still_ranks_where_float32_probabilities_saturate():
    predictor = tiny.predictor("bert")
    predictor.offsets = np.array([-22.0, 0.0])
    (scores,) = erasure(tiny.items(predictor, [EIGHT_UNITS]))
    assert len(set(scores)) == 8 and np.abs(scores).max() < 1e-7


def baseline_of(item, kind):
    baseline = embedded(item).detach()
    baseline[0, item.encoded.text_tokens] = item.predictor.stand_in_embedding("pad") if kind == "pad" else 0.0
    return baseline


@pytest.mark.parametrize("baseline", ["zero", "pad"])
def test_ig_equals_captums(predictor, baseline):
    items = tiny.items(predictor, TEXTS)
    for item, ours in zip(items, ig(items, baseline=baseline), strict=True):
        captum = IntegratedGradients(lambda embeddings, item=item: log_probabilities(item, embeddings))
        theirs = [
            summed(item, captum.attribute(embedded(item), baseline_of(item, baseline), label, n_steps=5)[0].sum(-1))
            for label in (item.target, item.foil)
        ]
        np.testing.assert_allclose(ours, contrast(*theirs), atol=1e-3)


@pytest.mark.parametrize(("architecture", "changes"), [("bert", {}), ("gpt2", {}), ("llama", {"rms_norm_eps": 1e-4})])
def test_ig_is_complete_at_many_steps(architecture, changes):
    (item,) = tiny.items(tiny.predictor(architecture, task=TASK, **changes), [EIGHT_UNITS])
    (values,) = integrated_gradients([item], steps=200, baseline="zero")
    change = (log_probabilities(item, embedded(item)) - log_probabilities(item, baseline_of(item, "zero")))[0].detach()
    assert change[[item.target, item.foil]].abs().max() > 0.05
    np.testing.assert_allclose(values.sum(1), change[[item.target, item.foil]], atol=1e-3)


def exact_shapley(worth, n):
    """From the definition. `worth` maps each set of units to its value."""
    values = 0
    for size in range(n):
        weight = factorial(size) * factorial(n - size - 1) / factorial(n)
        for others in map(frozenset, combinations(range(n), size)):
            values = values + weight * np.array([worth[others | {i}] - worth[others] for i in range(n)])
    return values.T


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_kernelshap_converges_to_exact_shapley_values_on_eight_units(architecture):
    (item,) = tiny.items(tiny.predictor(architecture, task=TASK), [EIGHT_UNITS])
    assert len(item.units) == 8
    worth = {}
    for kept in (frozenset(c) for size in range(9) for c in combinations(range(8), size)):
        embeddings = embedded(item).detach()
        for unit in set(range(8)) - kept:
            embeddings[0, item.encoded.unit_tokens[unit]] = item.predictor.stand_in_embedding("pad")
        worth[kept] = log_probabilities(item, embeddings)[0, [item.target, item.foil]].double().numpy()
    exact = exact_shapley(worth, 8)
    np.testing.assert_allclose(shapley_values([item], samples=254)[0], exact, atol=1e-4)
    np.testing.assert_allclose(kernelshap([item], samples=254)[0], contrast(*exact), atol=1e-3)

    # The sampled design, which longer texts get, approaches the same values.
    empty, full = worth[frozenset()], worth[frozenset(range(8))]
    errors = []
    for samples in (48, 2_000, 100_000):
        kept = sampled_coalitions(8, samples, np.random.default_rng(0))
        gains = np.array([worth[frozenset(np.flatnonzero(row).tolist())] for row in kept]) - empty
        errors.append(np.abs(regress(kept, np.ones(samples), gains, full - empty) - exact).max())
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 0.02 * np.abs(exact).max()


@pytest.mark.parametrize("units", [1, 2, 30, 2000])
def test_kernelshap_recovers_an_additive_model_at_any_length(units):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(units, 1))
    kept, weights = design(units, 2 * units + 32, rng)
    found = regress(kept, weights, kept @ truth, truth.sum(0))[0]
    assert found.sum() == pytest.approx(truth.sum())
    # Repeated draws can leave a few directions of a long text unmeasured.
    assert np.abs(found - truth[:, 0]).mean() < (1e-6 if units < 100 else 0.2)


def test_kernelshap_draws_its_default_budget_in_complementary_pairs():
    kept = sampled_coalitions(20, 72, np.random.default_rng(0))
    assert kept.shape == (72, 20) and (kept[::2] ^ kept[1::2]).all()
    (item,) = tiny.items(tiny.predictor("bert"), [EIGHT_UNITS])
    item.predictor.usage.clear()
    kernelshap([item])
    assert item.predictor.usage[id(item.encoded)]["forward"] == (2 * 8 + 32 + 2) * 10  # and the empty and the full text
