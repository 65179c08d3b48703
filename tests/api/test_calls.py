from pathlib import Path

import pandas
import peft
import pyarrow
import pytest
import tiny
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import cfbench
from cfbench.results.reading import read_results

TEXTS = tiny.TEXTS[:6]


def test_a_model_in_memory_gives_the_commands_result_and_stays_as_it_was(cli, saved):
    frame = pandas.DataFrame({"text": TEXTS, "label": [0, 1, 0, 1, 0, None]})
    model, tokenizer = tiny.build("bert")
    config = model.train().requires_grad_().config.to_dict()
    found = cfbench.evaluate(data=frame, model=model, tokenizer=tokenizer, method="gim", strategy="erase", output="own")
    assert model.training and all(one.requires_grad for one in model.parameters()) and model.config.to_dict() == config
    frame.to_parquet("data.parquet")
    cli(f"evaluate --data data.parquet --model {saved('bert')} --method gim --strategy erase")
    assert [one.records for one in read_results([Path("own")])] == [
        one.records for one in read_results([Path("results")])
    ]
    assert set(found.to_dataframe()["method"]) == {"gim", "random"} and len(found.to_dataframe("examples")) == 12
    assert found.answer.headline in repr(found) and found.answer.headline in found._repr_html_()
    assert [one.fields["text"] in TEXTS for one in found.explanations("gim")] == [True] * 6
    assert not list(Path("cache").glob("lent-*"))


def test_an_adapter_in_memory_is_explained_with_its_changes():
    base, tokenizer = tiny.build("bert")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    found = cfbench.explain(TEXTS[0], model=model, tokenizer=tokenizer, strategy="erase")
    with torch.no_grad():
        logits = model(**tokenizer(TEXTS[0], return_tensors="pt")).logits[0]
    assert found.margin == pytest.approx(abs(logits[0] - logits[1]).item(), abs=1e-4)


def test_a_scikit_learn_pipeline_is_explained_by_its_words(profile):
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(
        ["a fine film", "a dull film"], ["positive", "negative"]
    )
    found = cfbench.explain("What a <i>dull</i> film.", model=model, profile=profile, strategy=["prompted", "erase"])
    assert (found.target, found.flipped_at.keys()) == ("negative", {"prompted", "erase"})
    assert found.to_dataframe().sort_values("score").iloc[-1]["text"] == "dull"
    assert "dull" not in found.to_dataframe("edits").query("strategy == 'erase'").iloc[0]["text"]
    assert "<i>" not in found._repr_html_()


@pytest.mark.parametrize(
    "data",
    [
        {"text": TEXTS, "label": [1] * 6},
        [(text, "positive") for text in TEXTS],
        pyarrow.table({"text": TEXTS, "y": [1] * 6}),
    ],
)
def test_rows_come_in_many_shapes_and_a_dict_of_probabilities_goes_by_name(data):
    def model(texts):
        return [{"POS": 0.9, "neg": 0.1} for _ in texts]

    found = cfbench.evaluate(data=data, model=model, labels="negative,positive", method="random", strategy="erase")
    assert found.to_dataframe("examples")[["gold", "target"]].to_numpy().tolist() == [["positive"] * 2] * 6
    with pytest.raises(cfbench.UserError, match="are not the run's"):
        cfbench.explain("The team won.", task="ag_news", model=model, profile="quick", strategy="erase")


def test_functions_in_memory_are_never_answered_from_the_cache():
    state = {"word": "good", "sign": 1}

    def model(texts):
        return [0.9 if state["word"] in text else 0.2 for text in texts]

    def mine(item):
        return [state["sign"]] * len(item.units)

    def explain():
        found = cfbench.explain("a good film", model=model, labels="bad,fine", method=mine, strategy="erase")
        return found.target, found.scores

    assert explain() == ("fine", [1, 1, 1])
    state.update(word="great", sign=-1)
    assert explain() == ("bad", [-1, -1, -1])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"task": "demo", "stratgy": "erase"}, "Did you mean 'strategy'"),
        ({"task": "demo", "limit": 0}, "'limit': Input should be greater"),
        ({"task": "demo", "unit": "words"}, "'unit'"),
        ({"task": "xnli5", "method": "random"}, "one task"),
        ({"data": TEXTS}, "--model"),
        ({"data": TEXTS, "model": 7}, "is no model"),
    ],
)
def test_a_wrong_call_gets_a_message(options, words):
    with pytest.raises(cfbench.UserError, match=words):
        cfbench.evaluate(**options)
