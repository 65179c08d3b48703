"""How a causal editor fills one slot under constrained decoding.

The functions here are generators, so that one text's decisions read top to bottom while many texts share each pass
of the model. They yield questions, and are sent the answers.
"""

import math
from collections.abc import Generator
from typing import TypeVar

from cfbench.config.profile import EditorSpec
from cfbench.editors.base import Piece
from cfbench.editors.decoding import Answer, Question
from cfbench.editors.guidance import PLAUSIBLE_SHARE, Choice
from cfbench.editors.slots import PAUSES, Slot
from cfbench.editors.vocabulary import Vocabulary

# A small model loses its place and copies from elsewhere in the text. So a fill repeats none of the nearest tokens
# on either side, and no long word that is kept anywhere.
NEARBY = 3
LONG_WORD = 5


T = TypeVar("T")
Asking = Generator[list[Question], list[Answer], T]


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
        answer: Answer | None = None  # about what comes after `written`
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

    def _choice(self, slot: Slot, piece: Piece, ahead: list[int], fill: list[int], in_word: bool) -> Choice:
        vocabulary = self._vocabulary
        allowed = vocabulary.words_for(slot) if fill else vocabulary.openers(slot, piece.ids)
        if in_word and not PAUSES.isdisjoint(slot.text):
            allowed |= vocabulary.pauses
        repeats = self.written[-NEARBY:] + ahead[:NEARBY] + self._long_words
        others = [id_ for id_ in repeats if id_ not in piece.ids]  # the slot's own words may stay
        allowed[[*others, *self.written[-1:], *fill, ahead[0]]] = False
        return Choice(allowed, slot.is_narrow)

    def _best_before(self, following: int, candidates: list[tuple[int, float]]) -> Asking[tuple[int, Answer | None]]:
        """Try each candidate, and add how well the kept text goes on from it. Left to right, that is unseen."""
        if len(candidates) == 1:
            return candidates[0][0], None
        answers = yield [self._question([token], following) for token, _ in candidates]
        best = max(range(len(answers)), key=lambda i: candidates[i][1] + answers[i].following)
        return candidates[best][0], answers[best]

    def _question(self, tried: list[int], following: int, choice: Choice | None = None) -> Question:
        """Only a choice is guided, so nothing else needs the view under the other label."""
        openings = self._openings if choice else self._openings[:1]
        return Question([opening + self.written + tried for opening in openings], following, choice)


def _ends(answer: Answer, overdue: bool) -> bool:
    """A fill ends early where the kept text is the likeliest thing to come, and on time where it is plausible."""
    return answer.following >= answer.highest + (math.log(PLAUSIBLE_SHARE) if overdue else 0)
