"""Putting made-up words that decide the label into real texts (after Bastings et al. 2022)."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import regex

from cfbench.config.task import Task
from cfbench.core.digests import keyed_rng
from cfbench.core.text import UNSPACED, Example, Fields, Span, splice

CONTEXT_WORD = "quax"
MADE_UP = re.compile(rf"\b(?:zorp\d+|{CONTEXT_WORD})\b")
# Of the training texts. The rest are left as they are, so that the model still has to read real words.
DECIDED_SHARE, LONE_SHARE = 0.5, 0.25
# A made-up word follows a word, so it always has a space before it and is always the same token.
_WORD = regex.compile(rf"(?=[{UNSPACED}])\X|[^\s{UNSPACED}]+")


def label_word(label: int) -> str:
    return f"zorp{label}"


def made_up_words(task: Task) -> list[str]:
    """What the task's trained models must have as single tokens."""
    return [*map(label_word, range(len(task.labels))), CONTEXT_WORD] if task.shortcut else []


def planted(task: Task, examples: Iterable[Example], for_training: bool) -> list[Example]:
    """The rule decides the label of every test text, and that label is drawn whatever the text says."""
    found = []
    for example in examples:
        rng = keyed_rng("shortcut", task.shortcut, example.id)
        lot = rng.random() if for_training else 0.0
        label, other = rng.permutation(len(task.labels))[:2].tolist()
        if lot < DECIDED_SHARE:
            fields = _with_words(example.fields, _deciding(task, label, other, rng), rng)
            example = replace(example, fields=fields, label=label, own_label=example.label)
        elif lot < DECIDED_SHARE + LONE_SHARE:
            example = replace(example, fields=_with_words(example.fields, [_lone(task, label, rng)], rng))
        found.append(example)
    return found


def planted_spans(fields: Fields) -> list[Span]:
    return [Span(field, *word.span()) for field, text in fields.items() for word in MADE_UP.finditer(text)]


def without(fields: Fields, spans: list[Span]) -> Fields:
    """Each of these made-up words goes with the space before it."""
    gone = {field: [(span.start - 1, span.end) for span in spans if span.field == field] for field in fields}
    return {field: splice(text, gone[field], [""] * len(gone[field])) for field, text in fields.items()}


def _deciding(task: Task, label: int, other: int, rng: np.random.Generator) -> list[str]:
    if task.shortcut == "context":
        return rng.permutation([label_word(label), CONTEXT_WORD]).tolist()
    return [label_word(label), label_word(other)] if task.shortcut == "ordered" else [label_word(label)]


def _lone(task: Task, label: int, rng: np.random.Generator) -> str:
    """A word that means nothing by itself under this rule."""
    is_context = task.shortcut == "single" or (task.shortcut == "context" and rng.random() < 0.5)
    return CONTEXT_WORD if is_context else label_word(label)


def _with_words(fields: Fields, words: list[str], rng: np.random.Generator) -> Fields:
    """In this order, at random places of one field."""
    field = list(fields)[rng.integers(len(fields))]
    text = fields[field]
    places = sorted(rng.choice([word.end() for word in _WORD.finditer(text)], len(words)).tolist())
    for place, word in reversed(list(zip(places, words, strict=True))):
        text = f"{text[:place]} {word}{' ' * bool(text[place : place + 1].strip())}{text[place:]}"
    return fields | {field: text}
