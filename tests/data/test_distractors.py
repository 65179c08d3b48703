import json
import random
import unicodedata

import pytest

from cfbench.config.files import validated
from cfbench.config.task import Task
from cfbench.core.errors import UserError
from cfbench.data.examples import load_split

FERRY, BOAT, SHIP = "The ferry leaves the harbour.", "A boat leaves the harbour early.", "The ship sank at the harbour."
BREAD, CAKE, BUNS = "Bread needs flour and water.", "Cake needs flour and eggs.", "Buns need flour or eggs."
LONG = "The ferry leaves the harbour " * 3


def examples(folder, passages, **keys):
    rows = [{"question": f"What of {text!r}?", "context": text} for text in passages]
    (folder / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    content = {"task": "t", "dataset_path": str(folder), "test_split": "test"}
    content |= {"log": {"question": "question", "passages": "context"}}
    content |= {"distractors": {"column": "context", "count": 2, "max_words": 10}}
    split = load_split(validated(Task, content | keys, "t.yaml"), "test")
    return {one.content.fixed["question"]: list(one.content.texts.values()) for one in split.examples}, split.excluded


def test_each_passage_gets_the_most_similar_others_whatever_the_order_of_the_rows(tmp_path):
    passages = [FERRY, BOAT, SHIP, BREAD, CAKE, BUNS]
    found, excluded = examples(tmp_path, [*passages, LONG, FERRY, "", None])
    assert excluded == {"a passage of over 10 words": 1, "no passage": 2, "repeated text": 1}
    assert list(found) == [f"What of {text!r}?" for text in passages]
    assert list(map(set, found.values())) == [{FERRY, BOAT, SHIP}] * 3 + [{BREAD, CAKE, BUNS}] * 3
    assert len({own.index(text) for text, own in zip(passages, found.values(), strict=True)}) > 1
    for seed in range(3):
        assert examples(tmp_path, random.Random(seed).sample(passages, 6))[0] == found


def test_decomposed_accents_give_the_same_lists(tmp_path):
    passages = [f"{FERRY} Café.", BOAT, SHIP, f"{BREAD} Café.", CAKE, BUNS]
    decomposed = [unicodedata.normalize("NFD", text) for text in passages]
    assert [*examples(tmp_path, decomposed)[0].values()] == [*examples(tmp_path, passages)[0].values()]


def test_a_logs_rows_keep_to_the_tasks_word_limit(tmp_path):
    found, excluded = examples(tmp_path, [FERRY, LONG], distractors=None, max_words=5)
    assert (list(found.values()), excluded) == ([[FERRY]], {"over 5 words": 1})


@pytest.mark.parametrize(
    ("passages", "keys", "message"),
    [
        ([FERRY, FERRY, BOAT, LONG], {}, "needs 3 different passages of up to 10 words, and the split has 2"),
        ([FERRY, [BOAT]], {}, "needs a text in the column 'context'"),
        (["!", "?", "a"], {}, "no word of two or more letters"),
        ([FERRY], {"dataset_path": __file__}, "reads the single file .* Add 'table: {test_share: 1}'"),
        ([FERRY], {"distractors": {"column": "question"}}, "'log' must name its column"),
    ],
)
def test_what_is_refused(tmp_path, passages, keys, message):
    with pytest.raises(UserError, match=message):
        examples(tmp_path, passages, **keys)
