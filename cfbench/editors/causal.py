"""The `causal` editor under constrained decoding: it writes the text again, with a say only in the slots."""

from collections import deque
from contextlib import suppress

from cfbench.editors.base import Draft, Editor, Piece
from cfbench.editors.decoding import Decoder
from cfbench.editors.formats import CausalFormat
from cfbench.editors.slots import Slot, fill_slots, join_adjacent
from cfbench.editors.writing import Asking, Writer
from cfbench.models.batching import map_by_length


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
                rows += [opening + kept_start.ids for opening in openings]
        if writers:
            _run_writers(Decoder(self.model, len(drafts[0].labels)), writers, rows)
        return [fill_slots(draft.text, list(own), list(own.values())) for draft, own in zip(drafts, fills, strict=True)]

    def _write(self, pieces: list[Piece], fills: dict[Slot, str], room: int) -> Asking[None]:
        """Go through one text, and put each slot's new words in `fills`."""
        writer = Writer(self.vocabulary, self.spec, [id_ for piece in pieces if not piece.slot for id_ in piece.ids])
        spare = room - sum(piece.length for piece in pieces)
        for i, piece in enumerate(pieces):
            if slot := piece.slot:
                ahead = [id_ for later in pieces[i + 1 : i + 3] for id_ in later.ids] or [self.form.end]
                longest = 1 if slot.is_narrow else piece.length + min(self.spec.extra_tokens, max(0, spare))
                if fill := (yield from writer.fill(slot, piece, ahead, longest)):
                    fills[slot] = self.vocabulary.spell(slot, fill)
                    spare -= len(fill) - piece.length
                    continue
            writer.written += piece.ids


def _run_writers(decoder: Decoder, writers: list[Asking[None]], rows: list[list[int]]) -> None:
    """Every step feeds each text one token. The output layer runs only for texts whose writer has a choice."""
    running: list[tuple[Asking[None], deque[int]]] = [(writer, deque()) for writer in writers]
    asking = list(range(len(running)))
    log_qs = decoder.start(rows)
    while True:
        retracting = []
        for i, log_q in zip(asking, log_qs, strict=True):
            writer, unfed = running[i]
            with suppress(StopIteration):
                feed = writer.send(log_q)
                unfed.extend(feed.ids)
                retracting += [i] * feed.retract
        decoder.retract(retracting)
        unfinished = [i for i, (_, unfed) in enumerate(running) if unfed]
        if not unfinished:
            return
        if len(unfinished) < len(running):
            decoder.keep(unfinished)
            running = [running[i] for i in unfinished]
        tokens = [unfed.popleft() for _, unfed in running]
        asking = [i for i, (_, unfed) in enumerate(running) if not unfed]
        log_qs = decoder.step(tokens, asking)
