"""Asking a causal editor what comes next in many texts at once."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from cfbench.editors.guidance import Choice, best_tokens, fetched
from cfbench.models.batching import on_device
from cfbench.models.reading import Reader


class Question(NamedTuple):
    views: list[list[int]]  # all tokens so far under the wanted label, then perhaps under the one to move away from
    following: int  # the kept token that comes after the slot
    choice: Choice | None


class Answer(NamedTuple):
    """About the next token, in the first view."""

    likeliest: int
    highest: float  # its log q
    following: float  # the kept token's log q
    candidates: list[tuple[int, float]] | None  # for a choice: tokens with their guided scores, best first


def next_log_q(reader: Reader, rows: Sequence[Sequence[int]]) -> torch.Tensor:
    """(rows, vocabulary): log-probabilities of the token after each row."""
    return reader.logits(rows, [(i, len(row) - 1) for i, row in enumerate(rows)]).log_softmax(-1)


def answer(reader: Reader, questions: Sequence[Question], guidance: float, count: int) -> list[Answer]:
    """One pass. The vocabulary-wide work happens on the device, and a few numbers for each text come back."""
    log_q = next_log_q(reader, [view for question in questions for view in question.views])
    starts = [0, *accumulate(len(question.views) for question in questions)]
    first = on_device(starts[:-1], log_q.device)
    highest, likeliest = log_q.max(-1)
    following = log_q[first, on_device([question.following for question in questions], log_q.device)]
    parts = [torch.stack([likeliest[first].float(), highest[first], following], dim=-1)]
    if choices := {i: question.choice for i, question in enumerate(questions) if question.choice}:
        toward, away = log_q[
            on_device([[starts[i] for i in choices], [starts[i + 1] - 1 for i in choices]], first.device)
        ]
        parts.append(best_tokens(toward, away, list(choices.values()), guidance, count).flatten(0, 1))
    found = fetched(torch.cat(parts))
    candidates = {}
    for i, start in zip(choices, range(len(questions), len(found), count), strict=True):
        candidates[i] = [(int(token), score) for token, score, _ in found[start : start + count] if score > -math.inf]
    return [Answer(int(row[0]), row[1], row[2], candidates.get(i)) for i, row in enumerate(found[: len(questions)])]
