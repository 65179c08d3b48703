from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import tiny
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from cfbench.config.profile import PredictorSpec, load_profile
from cfbench.core.errors import UserError
from cfbench.models import files, hardware, loading
from cfbench.predictors.loading import load_predictor

CPU = hardware.choose_hardware("cpu")


def test_a_cpu_gets_float32_whatever_was_saved():
    model, tokenizer = tiny.build("llama")
    model.bfloat16().save_pretrained("half")
    tokenizer.save_pretrained("half")
    assert load_predictor(PredictorSpec(model="half"), tiny.DEMO, CPU, []).model.dtype == torch.float32


def test_no_kernels_are_fetched_from_the_hub(saved):
    assert not loading.load_model(saved("gpt2"), "causal", torch.float32).use_kernels


def test_weights_that_are_missing_are_an_error(saved):
    with pytest.raises(UserError, match="no weights for .*classifier"):
        loading.load_model(saved("distilbert", "masked"), "classifier", torch.float32)


def test_a_folder_without_a_tokenizer_is_refused():
    tiny.build("bert")[0].save_pretrained("bare")
    with pytest.raises(UserError, match="tokenizer"):
        loading.load_tokenizer("bare")


@pytest.mark.parametrize(
    ("architecture", "family", "settings"),
    [
        ("llama", "causal", {"target_modules": ["q_proj", "lm_head"]}),
        ("gemma", "causal", {"target_modules": ["v_proj", "embed_tokens"]}),
        ("bert", "classifier", {"target_modules": ["query"], "task_type": "SEQ_CLS"}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_somebody_elses_adapter_gives_pefts_logits(architecture, family, settings, saved):
    base = type(tiny.build(architecture, family)[0]).from_pretrained(saved(architecture))
    adapted = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    for weights in adapted.parameters():
        if weights.requires_grad:
            torch.nn.init.normal_(weights, std=0.2)
    adapted.save_pretrained("adapter")
    predictor = load_predictor(PredictorSpec(model="adapter"), tiny.DEMO, CPU, [])
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(predictor.model(ids).logits, adapted(input_ids=ids).logits, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="doesn't fit"):
        load_predictor(PredictorSpec(model=saved("gpt2", "classifier"), adapter="adapter"), tiny.DEMO, CPU, [])


@pytest.mark.parametrize(
    ("settings", "is_whole"),
    [
        ({"target_modules": ["query"]}, False),
        ({"target_modules": ["query", "pooler.dense"]}, False),
        ({"target_modules": ["query"], "modules_to_save": ["pooler"]}, True),
    ],
)
def test_an_adapter_must_bring_every_weight_that_its_model_lacks(settings, is_whole, saved):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(saved("bert", "masked"))  # has no pooler
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", **settings)).eval()
    adapted.save_pretrained("adapter")
    if is_whole:
        model, ids = load_predictor(PredictorSpec(model="adapter"), tiny.DEMO, CPU, []).model, torch.tensor([[5, 6, 7]])
        torch.testing.assert_close(model(ids).logits, adapted(input_ids=ids).logits, atol=1e-4, rtol=0)
    else:
        with pytest.raises(UserError, match="weights for .*bert.pooler.dense.weight.* modules_to_save"):
            load_predictor(PredictorSpec(model="adapter"), tiny.DEMO, CPU, [])


@pytest.mark.parametrize(
    ("cause", "message"),
    [(GatedRepoError, "gated. Accept its terms .* HF_TOKEN"), (RepositoryNotFoundError, "neither a folder nor")],
)
def test_what_the_hub_refuses_gets_its_own_message(cause, message, monkeypatch):
    def refuse(*_, **__):
        raise OSError("as a library wraps it") from cause("no", response=Mock(headers={}))

    monkeypatch.setattr(files, "hf_hub_download", refuse)
    with pytest.raises(UserError, match=message):
        load_predictor(PredictorSpec(model="someone/model"), tiny.DEMO, CPU, [])


def test_the_digest_follows_the_weights():
    first, same, other = (loading.weights_digest(tiny.build("gpt2", seed=seed)[0]) for seed in (0, 0, 1))
    assert first == same != other


def test_a_changed_folder_is_another_revision():
    first = files.revision(tiny.save(Path("model"), "gpt2"))
    assert first != files.revision(tiny.save(Path("model"), "gpt2", seed=1))


@pytest.mark.parametrize("name", ["paper", "paper-ft"])
def test_the_papers_profiles_fit_an_80_gib_gpu(name, monkeypatch):
    profile, gpu = load_profile(name), hardware.Hardware(torch.device("cuda"), torch.bfloat16)
    monkeypatch.setattr(hardware, "_memory", lambda _: 80 * hardware.GIB)
    hardware.check_memory(gpu, profile.predictor, profile.editors.values())
    monkeypatch.setattr(hardware, "_memory", lambda _: 16 * hardware.GIB)
    with pytest.raises(UserError, match="cuda has 16 GiB"):
        hardware.check_memory(gpu, profile.predictor, profile.editors.values())
