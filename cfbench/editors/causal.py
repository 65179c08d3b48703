"""The `causal` editor under constrained decoding: it writes the text again, with a say only in the slots."""

from collections import deque
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from cfbench.editors.base import Draft, Editor, Piece
from cfbench.editors.decoding import Decoder
from cfbench.editors.formats import CausalFormat
from cfbench.editors.guidance import choose
from cfbench.editors.slots import Slot, fill_slots, join_adjacent
from cfbench.models.batching import map_by_length

# A writer yields the tokens that it has added, and is sent log q of the token after them: (views, vocabulary).
Writer = Generator[list[int], torch.Tensor, None]


class CausalEditor(Editor):
    form: CausalFormat

    def rewrite(self, drafts: list[Draft]) -> list[str]:
        def tokens(draft: Draft) -> int:
            return 2 * len(self.form.tokens(draft.text)) * len(draft.labels) * self.rows_per_view

        return map_by_length(self.rewrite_batch, drafts, tokens, self.hardware.fits_decoding)

    @property
    def rows_per_view(self) -> int:
        return 1

    def openings(self, draft: Draft, pieces: list[Piece]) -> list[list[int]]:
        """What the editor reads before it writes, under each of the draft's labels."""
        masked = [self.form.mask if piece.slot else id_ for piece in pieces for id_ in piece.ids]
        return [self.form.opening(masked, label) for label in draft.labels]

    def rewrite_batch(self, drafts: list[Draft]) -> list[str]:
        fills: list[dict[Slot, str]] = [{} for _ in drafts]
        writers, rows = [], []
        for draft, own_fills in zip(drafts, fills, strict=True):
            pieces = self.lay_out(draft.text, join_adjacent(draft.text, draft.slots))
            openings = self.openings(draft, pieces)
            writer = self._write(pieces, own_fills, room=self.form.capacity - max(map(len, openings)))
            if (kept_start := next(writer, None)) is not None:
                writers.append(writer)
                rows += [opening + kept_start for opening in openings]
        if writers:
            _run_writers(Decoder(self.model, len(drafts[0].labels)), writers, rows)
        return [fill_slots(draft.text, list(own), list(own.values())) for draft, own in zip(drafts, fills, strict=True)]

    def _write(self, pieces: list[Piece], fills: dict[Slot, str], room: int) -> Writer:
        """Go through one text, and put each slot's new words in `fills`."""
        spare = room - sum(max(1, len(piece.ids)) for piece in pieces)
        written: list[int] = []
        fed = 0
        for i, piece in enumerate(pieces):
            if not (slot := piece.slot):
                written += piece.ids
                continue
            following = next((later.ids[0] for later in pieces[i + 1 :] if later.ids), self.form.end)
            own_length = max(1, len(piece.ids))
            longest = 1 if slot.kept else own_length + min(self.spec.extra_tokens, max(0, spare))
            fill: list[int] = []
            while len(fill) < longest:
                added, fed = written[fed:], len(written)
                log_q = yield added
                if fill:
                    # The last token may only finish a word, so that the bound doesn't cut one short.
                    allowed = self._continuations(fill[-1], may_begin_word=len(fill) < max(own_length, longest - 1))
                else:
                    allowed = self.vocabulary.openers(slot, piece.ids)
                allowed[written[-1:]] = False
                # Writing the token that comes next anyway ends the fill. At first it would stutter: "a film film".
                allowed[following] = bool(fill)
                token = choose(log_q, allowed, self.spec.guidance, optional=bool(slot.kept))
                if token is None or token == following:
                    break
                fill.append(token)
                written.append(token)
            if fill:
                fills[slot] = self.vocabulary.spell(slot, fill)
                spare -= len(fill) - own_length
            else:
                written += piece.ids or [self.form.mask]

    def _continuations(self, last: int, may_begin_word: bool) -> torch.Tensor:
        vocabulary = self.vocabulary
        in_word = not vocabulary.punctuation[last]
        allowed = (vocabulary.endings | vocabulary.clitics) & in_word
        if may_begin_word:
            allowed |= vocabulary.words | (vocabulary.punctuation & in_word)
        return allowed


@dataclass
class _Running:
    writer: Writer
    unfed: deque[int] = field(default_factory=deque)

    def answer(self, log_q: torch.Tensor) -> None:
        with suppress(StopIteration):
            self.unfed.extend(self.writer.send(log_q))


def _run_writers(decoder: Decoder, writers: list[Writer], rows: list[list[int]]) -> None:
    """Every step feeds each text one token. The output layer runs only for texts whose writer has a choice."""
    running = [_Running(writer) for writer in writers]
    asking = list(range(len(running)))
    log_qs = decoder.start(rows)
    while True:
        for i, log_q in zip(asking, log_qs, strict=True):
            running[i].answer(log_q)
        unfinished = [i for i, text in enumerate(running) if text.unfed]
        if not unfinished:
            return
        if len(unfinished) < len(running):
            decoder.keep(unfinished)
            running = [running[i] for i in unfinished]
        tokens = [text.unfed.popleft() for text in running]
        asking = [i for i, text in enumerate(running) if not text.unfed]
        log_qs = decoder.step(tokens, asking)
