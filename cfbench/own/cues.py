"""Cues for the prompted editor, from the labels' names or from texts of each label."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from cfbench.config.task import TaskIndex
from cfbench.data.labels import by_name
from cfbench.own.labels import says_nothing
from cfbench.predictors.segments import segment_starts

SENTIMENTS = {
    "negative": "awful , terrible . i hated it :",
    "neutral": "okay , average . neither good nor bad :",
    "positive": "wonderful , excellent . i loved it :",
}
CUE_WORDS = 8
CHARACTERS_READ = 2000  # of a text


def cues_from_names(labels: Sequence[str], is_pair: bool) -> dict[str, str]:
    """For those labels whose names say something."""
    known = _relations() if is_pair else SENTIMENTS
    cues = {}
    for label, position in zip(labels, by_name(labels, list(known)), strict=True):
        words = " ".join(re.findall(r"[^\W_]+", label)).lower()
        if position is not None:
            cues[label] = list(known.values())[position]
        elif words and not says_nothing(label):
            cues[label] = f"{words} :" if is_pair else f"{words} . this is about {words} :"
    return cues


def _relations() -> dict[str, str]:
    """A yes about a pair mostly says that its texts agree."""
    cues = TaskIndex().load(["snli"])[0].cues
    agreeing, differing = ("yes", "true", "duplicate", "equivalent"), ("no", "false", "not")
    return cues | dict.fromkeys(agreeing, cues["entailment"]) | dict.fromkeys(differing, cues["contradiction"])


def cue_from_texts(own: Sequence[str], others: Sequence[str]) -> str:
    """The words that most surely occur in more of a label's texts than of the others."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    ours, theirs = (Counter(word for text in texts for word in words_in(text)) for texts in (own, others))
    words = sorted(ours.keys() - ENGLISH_STOP_WORDS or ours)
    inside, outside = (np.array([counts[word] for word in words]) + 0.5 for counts in (ours, theirs))
    log_odds = np.log(inside / (len(own) + 1 - inside)) - np.log(outside / (len(others) + 1 - outside))
    sureness = log_odds / np.sqrt(1 / inside + 1 / outside)
    return " , ".join(words[i] for i in np.argsort(-sureness, kind="stable")[:CUE_WORDS]) + " :"


def words_in(text: str) -> set[str]:
    starts = segment_starts(text := text[:CHARACTERS_READ].lower(), "word")
    words = (text[start:end] for start, end in zip(starts, starts[1:], strict=False))
    return {word for word in words if word.isalpha() and (len(word) > 2 or not word.isascii())}
