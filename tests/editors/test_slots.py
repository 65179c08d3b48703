import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from cfbench.core.text import Span, keeps_unselected
from cfbench.editors.base import windows
from cfbench.editors.slots import Slot, fill_slots, find_slots, join_adjacent
from cfbench.editors.vocabulary import Vocabulary
from cfbench.models.tokens import TextTokenizer


def test_a_partly_selected_word_names_its_kept_letters():
    slots = find_slots("an unfunny, dull film", [(3, 5), (10, 11), (12, 16)])
    assert slots == [Slot(3, 10, "unfunny", ("", "funny")), Slot(10, 11, ","), Slot(12, 16, "dull")]
    assert join_adjacent("an unfunny, dull film", slots)[1:] == [Slot(10, 16, ", dull")]


def test_slots_are_never_joined_across_a_line_break():
    assert len(join_adjacent("a\nb", find_slots("a\nb", [(0, 1), (2, 3)]))) == 2


@pytest.mark.parametrize(
    ("text", "span", "fill", "expected"),
    [
        ("well-made", (4, 5), "and", "well and made"),
        ("good. Bad", (4, 5), "but", "good but Bad"),
        ("good.", (4, 5), "!", "good!"),
        ("(good)", (1, 5), "bad", "(bad)"),
        ("电影好看", (2, 3), "难", "电影难看"),
    ],
)
def test_a_fill_never_runs_into_its_neighbours(text, span, fill, expected):
    assert fill_slots(text, find_slots(text, [span]), [fill]) == expected


def test_an_uncased_editor_keeps_the_texts_case():
    tokenizer = tiny.wordpiece_tokenizer()
    vocabulary, story = Vocabulary(tokenizer, len(tokenizer)), tokenizer.convert_tokens_to_ids("story")
    spelled = [vocabulary.spell(Slot(0, 4, word), [story]) for word in ("Film", "FILM", "film", "sToRy")]
    assert spelled == ["Story", "STORY", "story", "sToRy"]
    partial = Slot(0, 5, "STill", ("ST", ""))
    allowed = {vocabulary.spellings[i] for i in vocabulary.first_tokens(partial, [story]).nonzero()[0]}
    assert " story" in allowed and all(word.startswith(" st") for word in allowed)
    assert vocabulary.spell(partial, [story]) == "STory"


@given(st.lists(st.sampled_from(["the", "film.", "xqzv", "a,b"]), min_size=1, max_size=60), st.integers(8, 20))
def test_windows_cover_the_text_in_whole_words(words, size):
    text, tokenizer = " ".join(words), TextTokenizer(tiny.wordpiece_tokenizer())
    parts = [text[start:end] for start, end in windows(text, tokenizer.tokens(text), size)]
    assert " ".join(parts) == text
    assert all(len(tokenizer.ids(part)) <= size for part in parts)


@pytest.mark.parametrize(
    ("edited", "kept"),
    [
        ("a fine film, sadly", True),
        ("a really very fine film, happily", True),
        ("A fine film, sadly", False),
        ("a fine film sadly", False),
        ("a film", False),
    ],
)
def test_a_change_outside_the_selection_is_noticed(edited, kept):
    selected = [Span("text", 2, 6), Span("text", 7, 11), Span("text", 18, 23)]
    assert keeps_unselected({"text": "a very dull film, sadly"}, {"text": edited}, selected) == kept
