"""Constrained decoding: how a causal editor fills one slot, while many texts share each pass of the model."""

import math
from collections.abc import Generator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch

from cfbench.config.profile import EditorSpec
from cfbench.editors.base import Piece
from cfbench.editors.guidance import PLAUSIBLE_SHARE, Candidates, best_tokens, to_host
from cfbench.editors.slots import PAUSES, Slot
from cfbench.editors.vocabulary import Vocabulary
from cfbench.models.batching import on_device
from cfbench.models.readers import Reader

# A small model loses its place and copies from elsewhere in the text. So a fill repeats none of the nearest tokens
# on either side, and no long word that is kept anywhere.
NEARBY = 3
LONG_WORD = 5
T = TypeVar("T")


class NextTokenQuery(NamedTuple):
    views: list[list[int]]  # all tokens so far under the wanted label, then perhaps under the one to move away from
    following: int  # the kept token that comes after the slot
    choice: Candidates | None


class NextToken(NamedTuple):
    """About the next token, in the first view."""

    likeliest: int
    highest: float  # its log q
    following: float  # the kept token's log q
    candidates: list[tuple[int, float]] | None  # for a choice: tokens with their guided scores, best first


def next_log_q(reader: Reader, rows: Sequence[Sequence[int]]) -> torch.Tensor:
    """(rows, vocabulary): log-probabilities of the token after each row."""
    return reader.logits(rows, [(i, len(row) - 1) for i, row in enumerate(rows)]).log_softmax(-1)


def next_tokens(reader: Reader, questions: Sequence[NextTokenQuery], guidance: float, count: int) -> list[NextToken]:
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
    found = to_host(torch.cat(parts))
    candidates = {}
    for i, start in zip(choices, range(len(questions), len(found), count), strict=True):
        candidates[i] = [(int(token), score) for token, score, _ in found[start : start + count] if score > -math.inf]
    return [NextToken(int(row[0]), row[1], row[2], candidates.get(i)) for i, row in enumerate(found[: len(questions)])]


Asking = Generator[list[NextTokenQuery], list[NextToken], T]


class Writer:
    """One text as far as it is written. `openings` is what the editor has read before, under each label."""

    def __init__(self, vocabulary: Vocabulary, spec: EditorSpec, openings: list[list[int]], kept: list[int]) -> None:
        self.written: list[int] = []
        self._vocabulary = vocabulary
        self._spec = spec
        self._openings = openings
        self._long_words = [id_ for id_ in kept if len(vocabulary.spellings[id_].strip()) >= LONG_WORD]

    def fill(self, slot: Slot, piece: Piece, ahead: list[int], longest: int) -> Asking[list[int]]:
        """Write up to `longest` tokens in the slot, which `ahead` follows. No tokens leave the slot as it is."""
        vocabulary, following = self._vocabulary, ahead[0]
        planned = 1 if slot.is_narrow else piece.length  # the editor saw as many masks
        last_word_by = max(planned, longest - 1)  # the last extra token may only finish a word, never begin one
        fill: list[int] = []
        answer: NextToken | None = None  # about what comes after `written`
        while len(fill) < longest:
            in_word = bool(fill) and not vocabulary.pauses[fill[-1]]
            if answer is None:
                # Past the planned length a fill mostly ends, and then needs no choice.
                choice = self._choice(slot, piece, ahead, fill, in_word) if len(fill) < planned else None
                (answer,) = yield [self._question([], following, choice)]
            if in_word and answer.likeliest != following and vocabulary.finishes_word(slot, answer.likeliest):
                token, answer = answer.likeliest, None
            elif len(fill) >= last_word_by or (fill and _ends(answer, overdue=len(fill) >= planned)):
                break
            else:
                if answer.candidates is None:
                    (answer,) = yield [self._question([], following, self._choice(slot, piece, ahead, fill, in_word))]
                if not answer.candidates:
                    break
                is_last = len(fill) + 1 >= planned
                token, answer = yield from self._best_before(following, answer.candidates[: None if is_last else 1])
            fill.append(token)
            self.written.append(token)
        return fill

    def _choice(self, slot: Slot, piece: Piece, ahead: list[int], fill: list[int], in_word: bool) -> Candidates:
        vocabulary = self._vocabulary
        allowed = vocabulary.words_for(slot) if fill else vocabulary.openers(slot, piece.ids)
        if in_word and not PAUSES.isdisjoint(slot.text):
            allowed |= vocabulary.pauses
        repeats = self.written[-NEARBY:] + ahead[:NEARBY] + self._long_words
        others = [id_ for id_ in repeats if id_ not in piece.ids]  # the slot's own words may stay
        allowed[[*others, *self.written[-1:], *fill, ahead[0]]] = False
        return Candidates(allowed, slot.is_narrow)

    def _best_before(self, following: int, candidates: list[tuple[int, float]]) -> Asking[tuple[int, NextToken | None]]:
        """Try each candidate, and add how well the kept text goes on from it. Left to right, that is unseen."""
        if len(candidates) == 1:
            return candidates[0][0], None
        answers = yield [self._question([token], following) for token, _ in candidates]
        best = max(range(len(answers)), key=lambda i: candidates[i][1] + answers[i].following)
        return candidates[best][0], answers[best]

    def _question(self, tried: list[int], following: int, choice: Candidates | None = None) -> NextTokenQuery:
        """Only a choice is guided, so nothing else needs the view under the other label."""
        openings = self._openings if choice else self._openings[:1]
        return NextTokenQuery([opening + self.written + tried for opening in openings], following, choice)


def _ends(answer: NextToken, overdue: bool) -> bool:
    """A fill ends early where the kept text is the likeliest thing to come, and on time where it is plausible."""
    return answer.following >= answer.highest + (math.log(PLAUSIBLE_SHARE) if overdue else 0)
