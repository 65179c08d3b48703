import pytest
import tiny
import torch

from cfbench.predictors.causal import mean_nll
from cfbench.run.search import Selection


def plain_nll(predictor, row, positions):
    ids = torch.tensor([row.ids])
    labels = torch.full_like(ids, -100)
    labels[0, positions] = ids[0, positions]
    embeddings = predictor.feeder.embed(row.ids).unsqueeze(0)
    inputs = {"inputs_embeds": embeddings, "attention_mask": torch.tensor([row.attention])}
    with torch.no_grad():
        logits = predictor.model(**inputs).logits
    return float(torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:].clamp(min=-100)))


@pytest.mark.parametrize("architecture", ["gpt2", "gptj", "llama", "gemma2"])
def test_likelihoods_are_the_plain_models(architecture):
    predictor = tiny.predictor(architecture)
    texts, expected = [], []
    for prediction in tiny.predictions(predictor, tiny.TEXTS[:3]):
        for strategy in ("erase", "unk", "mask", "att-zero"):
            for units in ((), (0,), (1, 4)):
                selection = Selection(prediction, units, strategy)
                row = predictor.variant(prediction.encoded, selection.keep, strategy)
                texts.append((row, selection.text_tokens))
                expected.append(plain_nll(predictor, row, [i for i in selection.text_tokens if row.ids[i] >= 0]))
    assert mean_nll(predictor, texts) == pytest.approx(expected, abs=1e-4)


def test_only_the_texts_own_tokens_count():
    predictor = tiny.predictor("llama")
    (prediction,) = tiny.predictions(predictor, ["the film is good"])
    last = len(prediction.encoded.units) - 1
    texts = []
    for units in ((0,), tuple(range(last + 1))):
        selection = Selection(prediction, units, "erase")
        texts.append((predictor.variant(prediction.encoded, selection.keep, "erase"), selection.text_tokens))
    (row, positions), rest = texts[0], "the film is good"[prediction.encoded.units[1].start :]
    assert predictor.tokenizer.decode([row.ids[i] for i in positions]).strip() == rest
    assert [nll is None for nll in mean_nll(predictor, texts)] == [False, True]
