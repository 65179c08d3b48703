"""Each backward rule on a case worked by hand, and whole models against what the rules imply."""

import math
from contextlib import suppress

import peft
import pytest
import tiny
import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from cfbench.attribution import backward_rules as rules
from cfbench.attribution.backward_rules import backward_rules
from cfbench.attribution.guard import changes, state_of
from cfbench.core.errors import UserError
from cfbench.methods.relevance import attnlrp, gim
from cfbench.models.architectures import KNOWN

IDS = torch.tensor([[5, 9, 40, 7, 23, 11, 60, 31, 17, 8, 52, 6, 44, 12, 29, 30]])  # longer than the sliding windows


def gradient(function, values, upstream):
    given = torch.tensor(values, requires_grad=True)
    return torch.autograd.grad(function(given), given, torch.tensor(upstream))[0].tolist()


@pytest.mark.parametrize(
    ("norm", "offset", "expected"),
    [
        (LlamaRMSNorm(2, eps=0), 0, [2 / 5, 30 / 5]),  # the root mean square of 1 and 7 is 5
        (GemmaRMSNorm(2, eps=0), 1, [3 / 5, 40 / 5]),
        (torch.nn.LayerNorm(2, eps=0), 0, [-14 / 3, 14 / 3]),  # their spread is 3, and 2 and 30 lie 14 from their mean
    ],
)
def test_a_norms_scale_is_a_constant(norm, offset, expected):
    norm.weight.data = torch.tensor([2.0, 3.0])
    found = gradient(lambda given: rules.frozen_norm(norm, (given,), norm(given), offset), [1.0, 7.0], [1.0, 10.0])
    assert found == pytest.approx(expected)


def test_an_activations_derivative_is_its_output_over_its_input():
    found = gradient(lambda given: rules.with_slope(torch.nn.SiLU(), given), [math.log(3), -math.log(3), 0], [4.0] * 3)
    assert found == pytest.approx([3, 1, 0])  # SiLU(x) / x is the sigmoid: ¾ and ¼


def test_the_softmax_goes_back_at_a_higher_temperature():
    scores = [math.log(9), 0.0]
    assert rules.tempered_softmax(torch.tensor(scores), 2).tolist() == pytest.approx([0.9, 0.1])
    # a = (¾, ¼) and g = (4, 0), so Σ a g = 3.
    assert gradient(lambda given: rules.tempered_softmax(given, 2), scores, [4.0, 0.0]) == pytest.approx([0.75, -0.75])


def test_queries_and_keys_get_a_quarter_and_values_a_half():
    query, key, value = (torch.tensor(one, requires_grad=True) for one in ([[1.0]], [[math.log(3)], [0]], [[4.0], [8]]))
    mixed = rules.attend(lambda q, k: q @ k.T, query, key, value)
    mixed.backward()
    # The weights are ¾ and ¼, so the scores' gradients are ¾ (4 - 5) and ¼ (8 - 5).
    assert mixed.item() == pytest.approx(5)
    assert query.grad.item() == pytest.approx(-0.75 * math.log(3) / 4)
    assert key.grad.flatten().tolist() == pytest.approx([-0.75 / 4, 0.75 / 4])
    assert value.grad.flatten().tolist() == pytest.approx([0.75 / 2, 0.25 / 2])


@pytest.mark.parametrize(("slopes", "expected"), [(True, 0.75), (False, 0.75 + math.log(3) * 0.75 * 0.25 / 2)])
def test_a_gated_product_passes_half_to_each_factor(slopes, expected):
    model, _ = tiny.build("llama")
    mlp = model.model.layers[0].mlp
    for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj):
        torch.nn.init.eye_(layer.weight)
    with backward_rules(model, slopes):
        found = gradient(mlp, [math.log(3)] * 32, [1.0] * 32)
    # Of x · SiLU(x), at a sigmoid of ¾: ½ SiLU(x) + ½ x SiLU'(x).
    assert found == pytest.approx([math.log(3) * expected] * 32, rel=1e-5)


@pytest.mark.parametrize("settings", [{"slopes": True}, {"temperature": 2}])
@pytest.mark.parametrize("architecture", KNOWN)
def test_a_patched_model_gives_the_same_logits_and_is_restored_even_after_an_exception(architecture, settings):
    predictor = tiny.predictor(architecture)
    model = predictor.model
    inputs = {"input_ids": IDS.repeat(2, 1), "attention_mask": (torch.arange(16) < torch.tensor([[16], [9]])).long()}
    plain, before = model(**inputs).logits, state_of(predictor)
    with suppress(KeyboardInterrupt), backward_rules(model, **settings):
        torch.testing.assert_close(model(**inputs).logits, plain, atol=2e-5, rtol=0)
        assert "its gradients" in changes(before, predictor)
        raise KeyboardInterrupt
    assert changes(before, predictor) == ""
    assert torch.equal(model(**inputs).logits, plain)


@pytest.mark.parametrize("architecture", KNOWN)
def test_relevance_is_conserved_where_nothing_absorbs_it(architecture):
    """Without biases, and with fixed attention weights, every layer is linear under the rules."""
    model, _ = tiny.build(architecture, **{"final_logit_softcapping": None} if architecture == "gemma2" else {})
    for name, weights in model.named_parameters():
        if name.endswith("bias") or any(word in name for word in ("position", "token_type", "wpe")):
            weights.zero_()
        elif weights.ndim == 1:
            weights.uniform_(0.5, 1.5)
    embeddings = model.get_input_embeddings()(IDS).requires_grad_()
    with backward_rules(model, slopes=True), rules.hooks.attention(model, _with_fixed_weights):
        logit = model(inputs_embeds=embeddings).logits.flatten()[-1]
        relevance = (torch.autograd.grad(logit, embeddings)[0] * embeddings).sum()
    assert relevance.item() == pytest.approx(logit.item(), abs=1e-4)


def _with_fixed_weights(weigh, query, key, value):
    return weigh(query, key).softmax(-1).detach() @ value


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "distilbert"])
def test_the_methods_equal_one_plain_pass_under_the_rules(architecture):
    predictor = tiny.predictor(architecture)
    items = tiny.items(predictor, tiny.TEXTS[:3])
    space = predictor.tokenizer.encode(" ", add_special_tokens=False) or [predictor.tokenizer.pad_token_id]
    embed = predictor.model.get_input_embeddings()
    for method, settings, origin in (
        (attnlrp, {"slopes": True}, 0),
        (gim, {"temperature": 2}, embed(torch.tensor(space))),
    ):
        for item, found in zip(items, method(items), strict=True):
            embeddings = embed(torch.tensor([item.encoded.row.ids])).requires_grad_()
            with backward_rules(predictor.model, **settings):
                item.margin(tiny.plain_scores(predictor, inputs_embeds=embeddings)).backward()
            expected = (embeddings.grad * (embeddings - origin)).sum(-1)[0, item.encoded.text_tokens]
            assert found == pytest.approx(item.to_units(expected.detach()), abs=1e-4)


def test_a_lora_adapter_gets_the_relevance_of_its_merged_model():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    wrapped = peft.get_peft_model(tiny.build("llama")[0], config).eval()

    def relevance(model):
        embeddings = model.get_input_embeddings()(IDS).requires_grad_()
        with backward_rules(model, slopes=True):
            return torch.autograd.grad(model(inputs_embeds=embeddings).logits[0, -1, 7], embeddings)[0]

    torch.testing.assert_close(relevance(wrapped), relevance(wrapped.merge_and_unload()), atol=1e-4, rtol=1e-3)


def test_an_unknown_or_altered_architecture_is_refused_untouched():
    altered = tiny.build("llama")[0]
    altered.model.layers[1].mlp = torch.nn.Identity()
    for model, words in ((tiny.build("phi")[0], "architecture 'phi'"), (altered, "not built like")):
        with pytest.raises(UserError, match=words), backward_rules(model):
            pass
        assert model.config._attn_implementation == "sdpa"
        assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
