"""A few checks on pretrained models, which are downloaded. `pytest -m "not real"` leaves them out."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from cfbench.config.profile import load_profile
from cfbench.models.hardware import choose_hardware
from cfbench.predictors.loading import load_predictor

pytestmark = pytest.mark.real


def test_gradnorm_beats_random_on_the_demo(cli):
    cli("evaluate --task demo --profile quick --method gradnorm2,random --strategy prompted --limit 12")
    found = {path.stem: json.loads(path.read_text()) for path in Path("results").rglob("*.json")}
    gradnorm, random = (found[name]["results"]["prompted"] for name in ("gradnorm2", "random"))
    assert found["random"]["accuracy"] > 0.8
    assert gradnorm["mask_percent"] < random["mask_percent"] - 5 and gradnorm["changed_other_text"] == 0


def test_smollm_with_its_chat_template():
    spec = load_profile("small").predictor.model_copy(update={"calibration_texts": 0})
    predictor = load_predictor(spec, tiny.DEMO, choose_hardware("cpu"), [])
    assert predictor.readers.shares_prefixes and predictor.identity["stand_ins"]["unk"] == "drawn embedding"
    encoded = [predictor.encode({"text": text}) for text in ("Čudovit 😀 film!", "Dull, and far too long.")]
    assert "😀" in [unit.text for unit in encoded[0].units]
    for one, scores in zip(encoded, predictor.scores([one.row for one in encoded]), strict=True):
        with torch.no_grad():
            expected = tiny.plain_scores(predictor, **predictor.tokenizer(one.prompt, return_tensors="pt"))[0]
        np.testing.assert_allclose(scores, expected, atol=1e-4)
