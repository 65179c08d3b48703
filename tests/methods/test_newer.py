"""Attention methods against transformers' own weights, and gradient methods against Captum."""

import numpy as np
import pytest
import tiny
import torch
from captum.attr import InputXGradient, IntegratedGradients

from cfbench.methods.attention import attention, grad_rollout, rolled_out, rollout
from cfbench.methods.baselines import position
from cfbench.methods.from_captum import deeplift, gradientshap
from cfbench.methods.gradients import gradinp, gradnorm2
from cfbench.methods.integrated_gradients import sig
from cfbench.methods.smoothgrad import smoothgrad

TEXTS = ["A naïve 😀 film.", *tiny.TEXTS[:2]]
LONG_LABELS = tiny.DEMO.model_copy(update={"doc_to_choice": ["zqx", "zqvw"]})


def test_rollout_by_hand():
    maps = torch.tensor([[[1, 0], [1, 0]], [[1, 0], [0.5, 0.5]]])
    # The last layer gives (¼, ¾), and the first moves half of that ¾ to the first token.
    assert rolled_out(maps, 1, 0.5).tolist() == [0.625, 0.375]


@pytest.mark.parametrize(
    ("architecture", "family"),
    [("llama", None), ("gemma2", None), ("gpt2", "classifier"), ("bert", None), ("roberta", None)],
)
def test_attention_methods_follow_from_the_plain_models_weights(architecture, family):
    predictor = tiny.predictor(architecture, family)
    items = tiny.items(predictor, TEXTS)
    found = zip(items, attention(items), attention(items, layer=0), rollout(items), grad_rollout(items), strict=True)
    model, outputs = predictor.model.requires_grad_(), []
    model.set_attn_implementation("eager")
    model.register_forward_hook(lambda _, __, output: outputs.append(output))
    for item, *ours in found:
        scores = tiny.plain_scores(predictor, input_ids=torch.tensor([item.encoded.row.ids]), output_attentions=True)
        weights = outputs[-1].attentions
        gradients = torch.autograd.grad(item.margin(scores), weights)
        first, last = (layer[0].mean(0) for layer in weights)
        early, late = ((layer * gradient)[0].relu().mean(0) for layer, gradient in zip(weights, gradients, strict=True))
        eye, read = torch.eye(len(first)), 0 if "bert" in architecture else -1
        expected = [last, first, (last + eye) @ (first + eye) / 4, (late + eye) @ (early + eye)]
        for own, matrix in zip(ours, expected, strict=True):
            assert own == pytest.approx(item.to_units(matrix[read, item.encoded.text_tokens].detach()), abs=2e-5)


def test_attention_is_the_same_where_labels_take_several_tokens():
    predictor = tiny.predictor("llama", task=LONG_LABELS)
    assert predictor.sums_log_probabilities
    items, plain = tiny.items(predictor, TEXTS), tiny.items(tiny.predictor("llama"), TEXTS)
    assert np.concatenate(rollout(items)) == pytest.approx(np.concatenate(rollout(plain)), abs=1e-6)
    assert grad_rollout(items)[1] == pytest.approx(grad_rollout(items[1:2])[0], abs=1e-5)


@pytest.fixture(scope="module", params=["llama", "distilbert"])
def item(request):
    return tiny.items(tiny.predictor(request.param), TEXTS[:1])[0]


def margin_at(item, embeddings):
    """Of the plain model, with these (rows, text tokens, width) in the text's place."""
    whole = item.predictor.model.get_input_embeddings()(torch.tensor([item.encoded.row.ids] * len(embeddings)))
    whole[:, item.encoded.text_tokens] = embeddings
    return item.margin(tiny.plain_scores(item.predictor, inputs_embeds=whole))


def test_sig_equals_captums_integrated_gradients_of_one_token_at_a_time(item):
    expected = []
    for token in range(len(item.embeddings)):
        start = item.embeddings.clone()
        start[token] = item.baseline("mask")
        found = IntegratedGradients(lambda given: margin_at(item, given)).attribute(
            item.embeddings[None], start[None], n_steps=5
        )
        expected.append(found.sum().item())
    assert sig(item) == pytest.approx(item.to_units(expected), abs=1e-4, rel=1e-3)


def test_smoothgrad_is_the_gradient_norm_without_noise_and_smaller_with_it(item):
    (plain,) = gradnorm2([item])
    assert smoothgrad([item], samples=2, noise=0)[0] == pytest.approx(plain, rel=1e-3)
    assert smoothgrad([item], samples=40, noise=3)[0].sum() < plain.sum() / 2


def test_the_adapter_gives_captum_the_margin_and_counts_the_cost(item):
    item.predictor.usage.clear()
    found, tokens = item.captum(InputXGradient), len(item.encoded.row.ids)
    assert item.predictor.usage[id(item.encoded)] == {"forward": tokens, "backward": tokens}
    assert found == pytest.approx(gradinp([item])[0], abs=1e-4)


def test_gradientshap_adds_up_to_the_change_of_margin():
    (item,) = tiny.items(tiny.predictor("distilbert", initializer_range=0.1), TEXTS[:1])
    np.random.seed(0)
    whole, none = margin_at(item, torch.stack([item.embeddings, item.baseline("mask").expand_as(item.embeddings)]))
    assert gradientshap(item, 201, "mask").sum() == pytest.approx((whole - none).item(), rel=0.1)


def test_deeplift_rescales_at_a_gelu():
    """With one activation as the only bend, the rule is exact and a gradient is not."""
    predictor = tiny.predictor("gpt2", num_hidden_layers=1)
    body = predictor.model.transformer
    body.ln_f = body.h[0].ln_1 = body.h[0].ln_2 = torch.nn.Identity()
    body.h[0].attn.c_attn.weight[:, :32] = 0  # no queries, so even attention
    body.h[0].attn.c_attn.weight *= 20
    (item,) = tiny.items(predictor, TEXTS[:1])
    whole, none = margin_at(item, torch.stack([item.embeddings, 0 * item.embeddings]))
    assert deeplift(item, "zero").sum() == pytest.approx((whole - none).item(), abs=1e-4)
    assert gradinp([item])[0].sum() != pytest.approx((whole - none).item(), abs=1e-3)


def test_position_ranks_from_either_end(item):
    assert (position(item).argmax(), position(item, "start").argmax()) == (len(item.units) - 1, 0)
