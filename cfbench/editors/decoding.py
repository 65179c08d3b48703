"""Constrained decoding: how a causal editor fills one slot, token by token.

So that many texts can share each pass of the model, the decoder never calls the model itself. It is a coroutine that
yields `NextTokenQuery`s and is sent their answers. `CausalEditor` collects the queries of all texts, and answers them
together with `next_tokens`. "log q" is the editor's log-probability, and a "fill" is a slot's new text.
"""

import math
from collections.abc import Generator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch

from cfbench.config.profile import EditorSpec
from cfbench.editors.base import Segment
from cfbench.editors.guidance import PLAUSIBLE_SHARE, Candidates, best_tokens, to_host
from cfbench.editors.slots import PAUSES, Slot
from cfbench.editors.vocabulary import Vocabulary
from cfbench.models.batching import on_device
from cfbench.models.readers import Reader

# A small model can lose its place and copy from elsewhere in the text. So a fill may not repeat any of the NEARBY
# tokens on either side, nor any unchanged token of the text that has at least LONG_WORD characters.
NEARBY = 3
LONG_WORD = 5
T = TypeVar("T")


class NextTokenQuery(NamedTuple):
    """A request for the model's prediction of the next token of one text."""

    views: list[list[int]]  # all tokens so far under the target label and, for guidance, under the other label
    following: int  # the unchanged token that follows the slot
    choice: Candidates | None  # the tokens to choose among, or None if no choice is needed


class NextToken(NamedTuple):
    """The answer to a NextTokenQuery. All log q values are those of the first view."""

    likeliest: int
    highest: float  # the log q of the likeliest token
    following: float  # the log q of the token that follows the slot
    candidates: list[tuple[int, float]] | None  # if a choice was requested: (token, guided score), best first


def next_log_q(reader: Reader, rows: Sequence[Sequence[int]]) -> torch.Tensor:
    """Return the log-probabilities of the token after each row, with shape (rows, vocabulary)."""
    return reader.logits(rows, [(i, len(row) - 1) for i, row in enumerate(rows)]).log_softmax(-1)


def next_tokens(reader: Reader, queries: Sequence[NextTokenQuery], guidance: float, count: int) -> list[NextToken]:
    """Answer all queries with one pass, giving up to `count` candidates for each choice.

    Everything that spans the vocabulary is computed on the device, and only a few numbers per text are copied back.
    """
    log_q = next_log_q(reader, [view for query in queries for view in query.views])
    starts = [0, *accumulate(len(query.views) for query in queries)]
    first = on_device(starts[:-1], log_q.device)
    highest, likeliest = log_q.max(-1)
    following = log_q[first, on_device([query.following for query in queries], log_q.device)]
    parts = [torch.stack([likeliest[first].float(), highest[first], following], dim=-1)]
    if choices := {i: query.choice for i, query in enumerate(queries) if query.choice}:
        toward, away = log_q[
            on_device([[starts[i] for i in choices], [starts[i + 1] - 1 for i in choices]], first.device)
        ]
        parts.append(best_tokens(toward, away, list(choices.values()), guidance, count).flatten(0, 1))
    values = to_host(torch.cat(parts))
    candidates = {}
    for i, start in zip(choices, range(len(queries), len(values), count), strict=True):
        candidates[i] = [(int(token), score) for token, score, _ in values[start : start + count] if score > -math.inf]
    return [NextToken(int(row[0]), row[1], row[2], candidates.get(i)) for i, row in enumerate(values[: len(queries)])]


# A coroutine that yields queries, is sent their answers, and finally returns a T.
DecodingCoroutine = Generator[list[NextTokenQuery], list[NextToken], T]


class ConstrainedDecoder:
    """Fills the slots of one text.

    `prompts` holds the editor's prompt under each label, and `kept` the text's tokens outside the slots. `written` is
    the output so far, to which the caller appends the unchanged tokens between slots.
    """

    def __init__(self, vocabulary: Vocabulary, spec: EditorSpec, prompts: list[list[int]], kept: list[int]) -> None:
        self.written: list[int] = []
        self._vocabulary = vocabulary
        self._spec = spec
        self._prompts = prompts
        self._long_words = [id_ for id_ in kept if len(vocabulary.spellings[id_].strip()) >= LONG_WORD]

    def fill(self, slot: Slot, segment: Segment, ahead: list[int], max_tokens: int) -> DecodingCoroutine[list[int]]:
        """Write up to `max_tokens` tokens in the slot, and return them. An empty list leaves the slot unchanged.

        `ahead` holds the tokens that follow the slot.
        """
        vocabulary, following = self._vocabulary, ahead[0]
        planned = 1 if slot.is_narrow else segment.length  # the number of masks that the editor saw
        last_word_by = max(planned, max_tokens - 1)  # the last extra token may only finish a word, never begin one
        fill: list[int] = []
        answer: NextToken | None = None  # the prediction for the token after `written`, once it is known
        while len(fill) < max_tokens:
            in_word = bool(fill) and not vocabulary.pauses[fill[-1]]
            if answer is None:
                # A fill usually ends at its planned length, so candidates are requested only if it goes on.
                choice = self._choice(slot, segment, ahead, fill, in_word) if len(fill) < planned else None
                (answer,) = yield [self._query([], following, choice)]
            if in_word and answer.likeliest != following and vocabulary.finishes_word(slot, answer.likeliest):
                token, answer = answer.likeliest, None
            elif len(fill) >= last_word_by or (fill and _ends(answer, overdue=len(fill) >= planned)):
                break
            else:
                if answer.candidates is None:
                    (answer,) = yield [self._query([], following, self._choice(slot, segment, ahead, fill, in_word))]
                if not answer.candidates:
                    break
                is_last = len(fill) + 1 >= planned
                token, answer = yield from self._best_before(following, answer.candidates[: None if is_last else 1])
            fill.append(token)
            self.written.append(token)
        return fill

    def _choice(self, slot: Slot, segment: Segment, ahead: list[int], fill: list[int], in_word: bool) -> Candidates:
        """Return the tokens that may come next in the slot."""
        vocabulary = self._vocabulary
        allowed = vocabulary.words_for(slot) if fill else vocabulary.first_tokens(slot, segment.ids)
        if in_word and not PAUSES.isdisjoint(slot.text):
            allowed |= vocabulary.pauses
        repeats = self.written[-NEARBY:] + ahead[:NEARBY] + self._long_words
        others = [id_ for id_ in repeats if id_ not in segment.ids]  # the slot's own words may stay
        allowed[[*others, *self.written[-1:], *fill, ahead[0]]] = False
        return Candidates(allowed, slot.is_narrow)

    def _best_before(
        self, following: int, candidates: list[tuple[int, float]]
    ) -> DecodingCoroutine[tuple[int, NextToken | None]]:
        """Return the candidate with the best sum of its own score and the log q of the token that follows the slot.

        Decoding from left to right would otherwise ignore how the text continues. If a pass was needed, the answer for
        the chosen token is returned too, so that the caller can reuse it.
        """
        if len(candidates) == 1:
            return candidates[0][0], None
        answers = yield [self._query([token], following) for token, _ in candidates]
        best = max(range(len(answers)), key=lambda i: candidates[i][1] + answers[i].following)
        return candidates[best][0], answers[best]

    def _query(self, tried: list[int], following: int, choice: Candidates | None = None) -> NextTokenQuery:
        """Build a query for the token after `written + tried`. Only a choice uses guidance and needs both views."""
        prompts = self._prompts if choice else self._prompts[:1]
        return NextTokenQuery([prompt + self.written + tried for prompt in prompts], following, choice)


def _ends(answer: NextToken, overdue: bool) -> bool:
    """Return whether the fill ends here.

    Before its planned length, the token after the slot must be the likeliest one. After that it need only be plausible.
    """
    return answer.following >= answer.highest + (math.log(PLAUSIBLE_SHARE) if overdue else 0)
