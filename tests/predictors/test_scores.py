"""Every path through a predictor gives the plain, unbatched model's logits."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from cfbench.core.errors import UserError
from cfbench.core.text import Content
from cfbench.models import readers
from cfbench.models.hardware import choose_hardware
from cfbench.models.optimisations import blocks
from cfbench.predictors.classifier import ClassifierPredictor
from cfbench.predictors.interface import Probe, Row
from cfbench.predictors.prompts import build_prompt
from cfbench.predictors.source import match_labels

MODELS = [(name, None) for name in tiny.CAUSAL + tiny.ENCODERS] + [("gpt2", "classifier"), ("llama", "classifier")]
TEXTS = ["Bad.", *tiny.TEXTS[:5]]


def plain(predictor, row):
    ids, attention = torch.tensor([row.ids]), torch.tensor([row.attention])
    return tiny.plain_scores(predictor, input_ids=ids, attention_mask=attention)[0].numpy()


@pytest.mark.parametrize(("architecture", "family"), MODELS)
def test_logits_equal_the_plain_models_whatever_the_batch(architecture, family):
    predictor = tiny.predictor(architecture, family)
    rng = np.random.default_rng(0)
    rows, expected = [], []
    for text in TEXTS:
        encoded = predictor.encode(Content.of({"text": text}))
        chat = hasattr(predictor, "readers")  # its template spells the special tokens
        inputs = predictor.tokenizer(encoded.prompt, add_special_tokens=not chat, return_tensors="pt")
        assert list(encoded.row.ids) == inputs["input_ids"][0].tolist()
        rows.append(encoded.row)
        expected.append(tiny.plain_scores(predictor, input_ids=inputs["input_ids"])[0].numpy())
        n = len(encoded.units)
        for strategy in ["erase", "att-zero"] + ["mask", "unk", "pad"] * (architecture in tiny.ENCODERS):
            for keep in [*~np.eye(n, dtype=bool)[1::2], np.r_[True, rng.random(n - 1) > 0.5]]:
                rows.append(predictor.variant(encoded, keep, strategy))
                expected.append(plain(predictor, rows[-1]))
    assert np.ptp(expected, axis=0).min() > 0.05
    for one in (predictor, *(tiny.predictor(architecture, family, batch_size=size) for size in (1, 4))):
        np.testing.assert_allclose(one.scores(rows), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", tiny.CAUSAL)
def test_mask_is_the_mean_embedding_where_there_is_no_mask_token(architecture):
    predictor = tiny.predictor(architecture)
    assert predictor.readers.shares_prefixes
    layer = predictor.model.get_input_embeddings()
    encoded = predictor.encode(Content.of({"text": TEXTS[1]}))
    keep = np.arange(len(encoded.units)) != 2
    embeddings = layer(torch.tensor([encoded.row.ids]))
    embeddings[0, encoded.unit_tokens[2]] = layer(torch.arange(len(predictor.tokenizer))).mean(0)
    expected = tiny.plain_scores(predictor, inputs_embeds=embeddings)
    np.testing.assert_allclose(predictor.scores([predictor.variant(encoded, keep, "mask")]), expected, atol=1e-4)


def test_control_tokens_never_stand_in_for_text():
    predictor = tiny.predictor("llama")
    rules = {role: stand_in.rule for role, stand_in in predictor.feeder.stand_ins.items()}
    assert rules == {"pad": "mean embedding", "mask": "mean embedding", "unk": "drawn embedding"}
    drawn = predictor.stand_in_embedding("unk")
    assert torch.equal(drawn, tiny.predictor("llama").stand_in_embedding("unk"))
    assert 0.5 < drawn.std() / predictor.model.get_input_embeddings().weight.std() < 1.5
    assert tiny.predictor("bert").feeder.stand_ins["unk"].rule == "token [UNK]"


def test_labels_with_one_first_token_get_summed_log_probabilities():
    labels = ["very good", "very bad indeed", "dull"]
    predictor = tiny.predictor("llama", task=tiny.DEMO.model_copy(update={"doc_to_choice": labels}))
    encoded = [predictor.encode(Content.of({"text": text})) for text in TEXTS]
    for one, scores in zip(encoded, predictor.scores([one.row for one in encoded]), strict=True):
        for label, score in zip(labels, scores, strict=True):
            ids = predictor.tokenizer.encode(f"{one.prompt} {label}", add_special_tokens=False)
            log_p = predictor.model(torch.tensor([ids])).logits[0].log_softmax(-1)
            assert score == pytest.approx(
                sum(float(log_p[i - 1, ids[i]]) for i in range(len(one.row.ids), len(ids))), abs=1e-4
            )


def test_a_pair_gets_its_token_types():
    predictor = tiny.predictor("bert")
    encoded = predictor.encode(Content.of({"premise": TEXTS[1], "hypothesis": TEXTS[2]}))
    expected = tiny.plain_scores(predictor, **predictor.tokenizer(TEXTS[1], TEXTS[2], return_tensors="pt"))
    np.testing.assert_allclose(predictor.scores([encoded.row]), expected, atol=1e-4)
    assert {unit.field for unit in encoded.units} == {"premise", "hypothesis"}


def test_what_rows_begin_with_is_computed_once_and_only_label_rows_come_out():
    predictor = tiny.predictor("llama", batch_size=1)
    fed, widths = [], []
    predictor.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: fed.append(given[0].numel()))
    predictor.model.register_forward_hook(lambda _, __, output: widths.append(output.logits.shape[1:]))
    rows = [(5, 6, 7, 8, 9), (5, 6, 7, 20), (5, 6, 7, 8, 9), (5, 21, 7)]
    predictor.scores([Row(ids, (1,) * len(ids), (0,) * len(ids)) for ids in rows])
    assert fed == [5, 1, 2] and widths == [(1, 2)] * 3


@pytest.mark.parametrize("labels", [["negative", "positive"], ["very good", "very bad indeed"]])
def test_a_prompt_that_ends_in_a_hidden_unit(labels):
    task = tiny.DEMO.model_copy(update={"doc_to_text": "{{text}}", "doc_to_choice": labels})
    predictor = tiny.predictor("gpt2", task=task, style="plain")
    encoded = predictor.encode(Content.of({"text": TEXTS[1]}))
    rows = [predictor.variant(encoded, keep, "att-zero") for keep in ~np.eye(len(encoded.units), dtype=bool)]
    found = predictor.scores(rows)
    predictor.readers.shares_prefixes = False
    np.testing.assert_allclose(found, predictor.scores(rows), atol=1e-4)
    if not predictor.sums_log_probabilities:
        np.testing.assert_allclose(found[-1], plain(predictor, rows[-1]), atol=1e-4)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_gradients_of_summed_log_probabilities_equal_the_plain_models(batch_size):
    labels = ["very good", "very bad indeed"]
    predictor = tiny.predictor(
        "llama", task=tiny.DEMO.model_copy(update={"doc_to_choice": labels}), batch_size=batch_size
    )
    encoded = [predictor.encode(Content.of({"text": text})) for text in TEXTS]
    for one, found in zip(
        encoded, predictor.gradients([Probe(one, lambda scores: scores) for one in encoded]), strict=True
    ):
        for ids, gradient in zip(predictor.label_ids, found, strict=True):
            embeddings = predictor.model.get_input_embeddings()(torch.tensor([[*one.row.ids, *ids]])).requires_grad_()
            log_p = predictor.model(inputs_embeds=embeddings).logits[0, len(one.row.ids) - 1 : -1].log_softmax(-1)
            log_p[range(len(ids)), ids].sum().backward()
            torch.testing.assert_close(gradient, embeddings.grad[0, one.text_tokens], atol=1e-3, rtol=1e-3)


def test_a_head_that_reads_every_position_gets_them_all():
    model, tokenizer = tiny.build("bert")
    model.bert.pooler.forward = lambda hidden: hidden.mean(1)
    predictor = ClassifierPredictor(model, tokenizer, tiny.DEMO.labels, choose_hardware("cpu"))
    row = predictor.encode(Content.of({"text": TEXTS[1]})).row
    np.testing.assert_allclose(predictor.scores([row])[0], plain(predictor, row), atol=1e-4)


def test_cost_counts_what_was_asked_for_before_sharing():
    predictor = tiny.predictor("llama")
    row = predictor.encode(Content.of({"text": TEXTS[1]})).row
    predictor.scores([row, row])
    assert predictor.usage[None] == {"forward": 2 * len(row.ids)}


@pytest.mark.parametrize("factor", [-1, torch.nan])
def test_a_cache_that_changes_the_scores_is_not_used(factor, monkeypatch, capsys):
    update = readers._NodeCache.update
    monkeypatch.setattr(
        readers._NodeCache,
        "update",
        lambda self, keys, values, *more, **_: update(self, keys, factor * values, *more),
    )
    predictor = tiny.predictor("gpt2")
    assert "can't use prefix sharing (its scores differ)" in capsys.readouterr().err
    row = predictor.encode(Content.of({"text": TEXTS[1]})).row
    np.testing.assert_allclose(predictor.scores([row])[0], plain(predictor, row), atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("bloom", {}),
        ("mpt", {}),
        ("opt", {}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 40}),
    ],
)
def test_models_that_count_distances_in_their_own_way_take_the_plain_path(architecture, settings, capsys):
    predictor = tiny.predictor(architecture, **settings)
    assert "can't use prefix sharing" in capsys.readouterr().err
    rows = [predictor.encode(Content.of({"text": text})).row for text in TEXTS]
    np.testing.assert_allclose(predictor.scores(rows), [plain(predictor, row) for row in rows], atol=1e-4)


@pytest.mark.parametrize("architecture", [*tiny.CAUSAL, "mpt", "opt"])
def test_half_precision_neither_hides_a_wrong_tree_nor_refuses_a_right_one(architecture):
    assert tiny.predictor(architecture, dtype="bfloat16").readers.shares_prefixes == (architecture in tiny.CAUSAL)


@pytest.mark.parametrize("architecture", ["bert", "llama"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory. Tried")])
def test_passes_halve_when_memory_runs_out_and_stay_so(error, architecture, capsys):
    predictor = tiny.predictor(architecture)
    rows = [predictor.encode(Content.of({"text": text})).row for text in tiny.TEXTS[:20]]
    expected = [plain(predictor, row) for row in rows]

    def cramped(_, given):
        if given[0].shape[:2].numel() > 100:
            raise error

    blocks(predictor.model)[-1].register_forward_pre_hook(cramped)
    np.testing.assert_allclose(predictor.scores(rows), expected, atol=1e-4)
    assert "Out of memory" in capsys.readouterr().err
    predictor.scores(rows)
    assert capsys.readouterr().err == ""


def test_erasing_the_whole_input_still_gives_scores():
    predictor = tiny.predictor("gpt2", "classifier")
    encoded = predictor.encode(Content.of({"text": "a"}))
    assert np.isfinite(predictor.scores([predictor.variant(encoded, [False], "erase")])).all()


@pytest.mark.parametrize(("architecture", "window"), [("bert", 32), ("xlm-roberta", 30), ("gpt2", 32)])
def test_the_window_is_the_longest_input_that_the_model_takes(architecture, window):
    predictor = tiny.predictor(architecture, "classifier", window=32)
    assert predictor.window == window
    predictor.model(torch.full((1, window), 9))
    with pytest.raises((IndexError, RuntimeError)):
        predictor.model(torch.full((1, window + 1), 9))


def test_labels_are_matched_by_name():
    def match(*outputs):
        return match_labels(["negative", "positive"], SimpleNamespace(id2label=dict(enumerate(outputs))))

    assert match("POSITIVE", "NEGATIVE") == match("pos", "neg") == [1, 0]
    assert match("LABEL_0", "LABEL_1") == [0, 1]
    for outputs in (["spam", "ham"], ["negative", "neutral", "positive"]):
        with pytest.raises(UserError, match="not the task's"):
            match(*outputs)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_label_scores_are_not_rounded_to_half_precision(architecture):
    predictor = tiny.predictor(architecture, dtype="bfloat16")
    scores = torch.tensor(predictor.scores([predictor.encode(Content.of({"text": text})).row for text in TEXTS]))
    assert not torch.equal(scores, scores.bfloat16().double())


def test_a_prompt_does_not_change_with_the_date():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y') }} {{ messages[0].content }}"
    assert build_prompt(tiny.DEMO, "chat", tokenizer).marked.startswith("2024 ")
