"""A run on the user's own data: its default score, the code that its answer ends with, and its editors' language."""

import shlex
from pathlib import Path

import pandas
import pytest
import tiny
from reading import read

import cfbench
from cfbench.config.settings import Settings
from cfbench.editors import vocabulary
from cfbench.editors.vocabulary import new_offensive_words
from cfbench.infer.plans import evaluation_plans
from cfbench.results.answer import usage
from cfbench.results.files import read_results


def write_reviews(count=60, repeats=1, labelled=True):
    rows = {"review": [" ".join([text] * repeats) for text in tiny.TEXTS[:count]]}
    pandas.DataFrame(rows | ({"label": [i % 2 for i in range(count)]} if labelled else {})).to_csv("r.csv", index=False)


def plan_with(saved, **options):
    settings = Settings(**{"profile": "", "methods": ["gim"]} | options, data=Path("r.csv"), model=saved("bert"))
    return evaluation_plans([], settings)[0]


@pytest.mark.parametrize(("repeats", "levels"), [(1, (10, 20, 30, 40, 50)), (4, (5, 10, 20)), (12, (2, 5, 10))])
def test_the_default_is_drop_under_neutral_at_levels_that_suit_the_length(saved, repeats, levels):
    write_reviews(repeats=repeats)
    plan = plan_with(saved)
    assert (list(plan.strategies), plan.settings.metric, plan.settings.unit) == (["neutral"], "drop", "word")
    assert plan.levels.values == levels and [one.label for one in plan.methods] == ["gim", "random", "lexicon"]


@pytest.mark.parametrize("file", [{"count": 6}, {"labelled": False}])
def test_no_row_is_held_out_where_no_lexicon_can_be_fitted(saved, file):
    write_reviews(**file)
    plan = plan_with(saved)
    assert plan.task.training_split is None and [one.label for one in plan.methods] == ["gim", "random"]


@pytest.mark.parametrize(
    ("options", "has_profile_strategies"),
    [
        ({"controls": ["placebo"]}, True),
        ({"controls": ["oracle"]}, False),
        ({"controls": ["reversed"]}, False),
        ({"aopc": True}, True),
        ({"cues": ["positive=I love it :"]}, True),
        ({"profile": "small"}, True),
        ({"profile": "quick"}, False),
        ({"all_levels": True, "seed": 3, "lds": 4}, False),
    ],
)
def test_no_other_option_changes_the_score(saved, options, has_profile_strategies):
    write_reviews(repeats=4)
    plan = plan_with(saved, **options)
    first, *others = plan.strategies
    assert (first, plan.settings.metric, plan.settings.unit, plan.levels.values) == (
        "neutral",
        "drop",
        "word",
        (5, 10, 20),
    )
    assert [one.label for one in plan.methods] == ["gim", "random", "lexicon"]
    assert others == list(plan.by_flips) == plan.profile.strategies * has_profile_strategies


def test_mask_percent_keeps_the_papers_levels_and_strategies_on_long_texts(saved):
    write_reviews(repeats=12)
    plan = plan_with(saved, unit="token", metric="mask_percent")
    assert plan.levels.values == (10, 20, 30, 40, 50) and list(plan.strategies) == plan.profile.strategies


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (("bert",), "--label-map 0=positive,1=negative --no-zero-shot"),
        (("llama",), "--labels bad,good --prompt 'It is {review}\\nSo:' --calibrate"),
        (("bert", None, ["LABEL_0"]), "--query 'a \"good\" film' --threshold -1"),
        (("t5",), "--generate --prompt '{review} Why?' --max-new-tokens 2"),
    ],
)
def test_the_command_and_the_python_lines_give_the_evaluated_scores(cli, saved, model, options):
    write_reviews(12)
    command = f"evaluate --data r.csv --model {saved(*model)} --method ig:steps=2 --strategy erase --limit 2 {options}"
    cli("", *shlex.split(command))
    (result,) = [one for one in read_results([Path("results")]) if one.summary.method == "ig:steps=2"]
    code, record = usage(result.summary), result.records[0]
    cli("", *shlex.split(code.command.replace(".html", ".jsonl"))[1:])
    rows = pandas.read_json("explained.jsonl", lines=True).set_index("review")
    assert [one["score"] for one in rows["scores"][record.fields["text"]]] == pytest.approx(record.scores, abs=1e-3)
    exec(code.python, names := {"texts": [record.fields["text"]]})
    assert names["explanations"][0].scores == pytest.approx(record.scores, abs=1e-3)


def test_objects_in_memory_appear_by_name_and_have_no_command():
    model, tokenizer = tiny.build("bert")
    cfbench.evaluate(data=tiny.TEXTS[:2], model=model, tokenizer=tokenizer, method="gim", strategy="erase", output="o")
    code = usage(next(one for one in read_results([Path("o")]) if one.summary.method == "gim").summary)
    exec(code.python, names := {"model": model, "tokenizer": tokenizer, "texts": ["a good film"]})
    assert code.command is None and names["explanations"][0].method == "gim"


@pytest.mark.parametrize("strategy", ["prompted", "causal:decoding=free", "causal"])
def test_an_editor_writes_no_listed_word_that_the_text_lacks_unless_asked(cli, saved, profile, monkeypatch, strategy):
    write_reviews(20)
    command = f"evaluate --data r.csv --model {saved('bert')} --profile {profile} --method random --limit 2"
    command += " --all-levels --no-fitness"

    def new_words(output):
        edits = [
            (set(offensive_words(step["fields"]["text"])), set(offensive_words(record["fields"]["text"])))
            for record in read(output, "random")[1]
            for search in record["strategies"].values()
            for step in search["steps"]
        ]
        return {word for edited, original in edits for word in edited - original}

    def offensive_words(text):
        return [text[start:end].lower() for start, end in new_offensive_words(text, "")]

    # A tiny model knows no real obscenity, so about half of all words count as one.
    monkeypatch.setattr(vocabulary, "is_offensive", lambda word: word.isalpha() and len(word) % 2 == 0)
    cli(f"{command} --strategy {strategy}{',' if ':' in strategy else ':'}offensive=allow --output asked")
    cli(f"{command} --strategy {strategy} --output usual")
    assert new_words("asked") and not new_words("usual")
