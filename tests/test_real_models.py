"""A few checks on pretrained models, which are downloaded. `pytest -m "not real"` leaves them out."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from decisions import decide, opening_of, plain_answer, plain_log_probability, plain_text_log_probability

from cfbench.config.profile import PredictorSpec, load_profile
from cfbench.config.task import Generation, TaskIndex
from cfbench.core.text import Content
from cfbench.data.examples import load_split
from cfbench.models.hardware import choose_hardware
from cfbench.predictors.loading import load_predictor
from cfbench.predictors.predictions import own_scores

pytestmark = pytest.mark.real
LANGUAGE_MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"]


def test_gradnorm_beats_random_on_the_demo(cli):
    options = "--strategy prompted --metric mask_percent --no-fitness --limit 12"
    cli(f"evaluate --task demo --profile quick --method gradnorm2,random {options}")
    found = {path.stem: json.loads(path.read_text()) for path in Path("results").rglob("*.json")}
    gradnorm, random = (found[name]["results"]["prompted"] for name in ("gradnorm2", "random"))
    assert found["random"]["accuracy"] > 0.8
    assert gradnorm["mask_percent"] < random["mask_percent"] - 5 and gradnorm["changed_other_text"] == 0


def test_smollm_with_its_chat_template():
    spec = load_profile("small").predictor.model_copy(update={"calibration_texts": 0})
    predictor = load_predictor(spec, tiny.DEMO, choose_hardware("cpu"), [])
    assert predictor.readers.shares_prefixes and predictor.identity["stand_ins"]["unk"] == "drawn embedding"
    encoded = [predictor.encode(Content.of({"text": text})) for text in ("Čudovit 😀 film!", "Dull, and far too long.")]
    assert "😀" in [unit.text for unit in encoded[0].units]
    for one, scores in zip(encoded, predictor.scores([one.row for one in encoded]), strict=True):
        with torch.no_grad():
            expected = tiny.plain_scores(predictor, **predictor.tokenizer(one.prompt, return_tensors="pt"))[0]
        np.testing.assert_allclose(scores, expected, atol=1e-4)


def decisions_of(model, task_name, examples):
    (task,) = TaskIndex().load([task_name])
    if task.decision == "answer":
        task = task.model_copy(update={"generation_kwargs": Generation(until=["\n"], max_gen_toks=6)})
    # Without its chat template, SmolLM2 often ends its answer at once.
    spec = PredictorSpec(model=model, prompt="auto" if task.decision == "answer" else "plain")
    predictor = load_predictor(spec, task, choose_hardware("cpu"), [])
    return predictor, decide(predictor, load_split(task, "train", most=examples).examples, "sentence")


@pytest.mark.parametrize("model", LANGUAGE_MODELS)
@torch.no_grad()
def test_choice_scores_are_the_plain_models(model):
    predictor, predictions = decisions_of(model, "demo_choice", 2)
    for one in predictions:
        expected = [plain_text_log_probability(predictor, one.encoded.prompt, option) for option in one.labels]
        np.testing.assert_allclose(one.scores, expected, atol=1e-3)


@pytest.mark.parametrize("model", LANGUAGE_MODELS)
@torch.no_grad()
def test_answers_and_their_flips_are_those_of_generating(model):
    predictor, predictions = decisions_of(model, "demo_qa", 2)
    verdicts = []
    for one in predictions:
        answer = one.encoded.continuation.options[0]
        units = len(one.encoded.units)
        rows = [predictor.variant(one.encoded, keep, "erase") for keep in ~np.eye(units + 1, units, -1, dtype=bool)]
        for row, scores in zip(rows, own_scores(predictor, rows), strict=True):
            expected = plain_log_probability(predictor.model, row.ids, answer, opening=opening_of(predictor))
            assert one.margin_of(scores) == pytest.approx(float(expected), abs=1e-3)
            verdicts.append(one.answer_lost(scores))
            assert verdicts[-1] == (plain_answer(predictor, row.ids, 6, ["\n"]) != one.labels[one.target])
        assert not one.answer_lost(one.scores)
    assert set(verdicts) == {True, False}
