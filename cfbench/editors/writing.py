"""How a causal editor fills one slot under constrained decoding.

The functions here are generators, so that one text's decisions read top to bottom while many texts share each pass
of the model. They yield a `Feed`, and are sent log q of the token after it: (views, vocabulary).
"""

import math
from collections.abc import Generator
from typing import NamedTuple, TypeVar

import torch

from cfbench.config.profile import EditorSpec
from cfbench.editors.base import Piece
from cfbench.editors.guidance import PLAUSIBLE_SHARE, candidates
from cfbench.editors.slots import PAUSES, Slot
from cfbench.editors.vocabulary import Vocabulary

# A small model loses its place and copies from elsewhere in the text. So a fill repeats none of the nearest tokens
# on either side, and no long word that is kept anywhere.
NEARBY = 3
LONG_WORD = 5


class Feed(NamedTuple):
    ids: list[int]
    retract: bool = False  # first take back the last token fed


T = TypeVar("T")
Asking = Generator[Feed, torch.Tensor, T]


class Writer:
    """One text as far as it is written."""

    def __init__(self, vocabulary: Vocabulary, spec: EditorSpec, kept: list[int]) -> None:
        self.written: list[int] = []
        self._vocabulary = vocabulary
        self._spec = spec
        self._long_words = [id_ for id_ in kept if len(vocabulary.spellings[id_].strip()) >= LONG_WORD]
        self._fed: list[int] = []  # `written` up to some point, and perhaps one token that was only tried
        self._log_q: torch.Tensor | None = None

    def fill(self, slot: Slot, piece: Piece, ahead: list[int], longest: int) -> Asking[list[int]]:
        """Write up to `longest` tokens in the slot, which `ahead` follows. No tokens leave the slot as it is."""
        vocabulary, following = self._vocabulary, ahead[0]
        planned = 1 if slot.is_narrow else piece.length  # the editor saw as many masks
        last_word_by = max(planned, longest - 1)  # the last extra token may only finish a word, never begin one
        fill: list[int] = []
        while len(fill) < longest:
            log_q = yield from self._after(self.written)
            likeliest = int(log_q[0].argmax())
            in_word = bool(fill) and not vocabulary.pauses[fill[-1]]
            if in_word and likeliest != following and vocabulary.finishes_word[likeliest]:
                token = likeliest
            elif len(fill) >= last_word_by or (fill and _ends(log_q[0], following, overdue=len(fill) >= planned)):
                break
            else:
                allowed = vocabulary.words.clone() if fill else vocabulary.openers(slot, piece.ids)
                if in_word and not PAUSES.isdisjoint(slot.text):
                    allowed |= vocabulary.pauses
                repeats = self.written[-NEARBY:] + ahead[:NEARBY] + self._long_words
                allowed[[id_ for id_ in repeats if id_ not in piece.ids]] = False  # the slot's own words may stay
                allowed[[*self.written[-1:], *fill, following]] = False
                is_last = len(fill) + 1 >= planned
                scores = candidates(log_q, allowed, self._spec.guidance, self._spec.beams if is_last else 1, slot)
                if not scores:
                    break
                token = yield from self._best_before(following, scores)
            fill.append(token)
            self.written.append(token)
        return fill

    def _best_before(self, following: int, scores: dict[int, float]) -> Asking[int]:
        """Try each candidate, and add how well the kept text goes on from it. Left to right, that is unseen."""
        if len(scores) > 1:
            for token in reversed(scores):  # the likely winner last, so that it needn't be fed again
                log_q = yield from self._after([*self.written, token])
                scores[token] += float(log_q[0, following])
        return max(scores, key=scores.__getitem__)

    def _after(self, ids: list[int]) -> Asking[torch.Tensor]:
        if self._log_q is None or ids != self._fed:
            retract = ids[: len(self._fed)] != self._fed
            feed = Feed(ids[len(self._fed) - retract :], retract)
            self._fed = list(ids)
            self._log_q = yield feed
        return self._log_q


def _ends(log_q: torch.Tensor, following: int, overdue: bool) -> bool:
    """A fill ends early where the kept text is the likeliest thing to come, and on time where it is plausible."""
    return bool(log_q[following] >= log_q.max() + (math.log(PLAUSIBLE_SHARE) if overdue else 0))
