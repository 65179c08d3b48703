from pathlib import Path

import pytest

from cfbench.config.profile import load_profile, profile_files
from cfbench.config.settings import choose_strategies, parse_names
from cfbench.config.task import TaskIndex, load_task_file
from cfbench.core.errors import UserError

TASK = """task: mine
dataset_path: ./data
test_split: test
doc_to_text: "Is it spam? {{body}} Answer:"
doc_to_choice: [no, yes]
"""


def load(text, encoding="utf-8"):
    Path("mine.yaml").write_bytes(text.encode(encoding))
    return load_task_file(Path("mine.yaml"))


def task(name):
    return TaskIndex().load([name])[0]


def test_every_built_in_task_loads_under_every_profile():
    index = TaskIndex()
    assert set(index.files) >= {"sst2", "imdb", "imdb_long", "ag_news", "demo", "snli"}
    assert set(profile_files()) == {"quick", "small", "small-ft", "paper", "paper-ft", "thesis"}
    for one in index.load(list(index.files)):
        for name in profile_files():
            assert len(choose_strategies([], load_profile(name, one), one)) == {"quick": 5, "thesis": 6}.get(name, 7)


def test_quick_takes_the_tasks_classifier_or_else_smalls_predictor():
    ready = load_profile("quick", task("imdb")).predictor
    assert "sst-2" in ready.model and ready.calibration_texts == 0
    assert load_profile("quick", task("ag_news")).predictor == load_profile("small").predictor


def test_a_lone_text_is_called_text_and_yes_stays_a_label():
    mine = load(TASK)
    assert mine.columns == {"text": "body"} and mine.labels == ["no", "yes"]
    assert mine.dataset_path == str(Path("data").resolve())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    assert load(TASK.replace("\n", "\r\n"), encoding) == load(TASK)


def test_a_variant_includes_a_built_in_task():
    variant = load("include: sst2.yaml\ntask: sst2_short\nmax_words: 10\n")
    assert variant.max_words == 10 and variant.cues == task("sst2").cues


def test_groups_and_tags_name_several_tasks():
    Path("mine.yaml").write_text(f"{TASK}tag: ours\n")
    Path("unrelated.yml").write_text("- a list\n---\n!tagged {")
    Path("both.yaml").write_text("group: both\ntask: [mine, sst2]\n")
    assert [one.task for one in TaskIndex([Path()]).load(["both", "ours"])] == ["mine", "sst2"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}, *a{i - 1}]\n" for i in range(1, 30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TASK.replace("test_split", "test_splt"), "Unknown key 'test_splt'. Did you mean 'test_split'"),
        (TASK + "chat: {usr: x}", "Did you mean 'user'"),
        (TASK.replace("test_split: test\n", ""), "'test_split' is missing"),
        (TASK + "task: again", "line 6.*given twice"),
        (TASK + "max_words: many", "'max_words'.*integer"),
        (TASK + "cues: {no: a}", "one entry for each label"),
        (TASK + "tuned_prompt: no text here", "exactly once"),
        (TASK + "tuned_prompt: '{{body | upper}}'", "without filters"),
        (TASK + "tuned_prompt: '{{body.__class__.__mro__}}'", "can't be filled"),
        (TASK + "include: mine.yaml", "includes it in turn"),
        (TASK + "include: absent.yaml", "neither beside it nor built in"),
        (TASK + "\tx: 1", "not valid YAML"),
        ("", "key: value"),
        pytest.param(BOMB, "aliases", id="aliases"),
    ],
)
def test_a_bad_task_file_is_refused_with_its_cause(text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_options_belong_to_the_name_before_them():
    choices = parse_names(["ig:steps=9,baseline=pad, random", "random"])
    assert [choice.label for choice in choices] == ["ig:baseline=pad,steps=9", "random"]


def test_strategy_options_change_the_editor_and_its_recipe():
    choices = parse_names(["pythia-1.4b:decoding=free,steps=7,lora_rank=4"])
    (spec,) = choose_strategies(choices, load_profile("paper"), task("sst2")).values()
    assert (spec.decoding, spec.training.steps, spec.training.epochs, spec.training.lora.rank) == ("free", 7, None, 4)


def test_several_includes_apply_in_order_and_a_shared_one_once(tmp_path):
    (tmp_path / "long.yaml").write_text("include: demo.yaml\nmax_words: 99\nmin_editor_words: 3\n")
    (tmp_path / "short.yaml").write_text("include: demo.yaml\nmax_words: 5\ndescription: short\n")
    (tmp_path / "both.yaml").write_text("include: [short.yaml, long.yaml]\ntask: both\n")
    task = load_task_file(tmp_path / "both.yaml")
    assert (task.max_words, task.min_editor_words, task.description) == (99, 3, "short")


@pytest.mark.parametrize(
    ("template", "fields"),
    [
        ("Is the hypothesis entailed?\n{{premise}}\n{{hypothesis}}", ["premise", "hypothesis"]),
        ("{{text2}} {{text}}", ["text2", "text"]),
        ("{# b #}{{ z }} {{ b }}", ["z", "b"]),
    ],
)
def test_fields_are_in_the_order_of_their_placeholders(template, fields):
    (task,) = TaskIndex().load(["demo"])
    assert list(task.model_copy(update={"doc_to_text": template, "fields": {}}).columns) == fields
