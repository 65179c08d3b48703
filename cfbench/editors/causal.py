"""The `causal` editor under constrained decoding: it writes the text again, with a say only in the slots."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cfbench.config.profile import EditorSpec
from cfbench.editors.base import Draft, Editor, Piece
from cfbench.editors.decoding import answer
from cfbench.editors.formats import CausalFormat
from cfbench.editors.slots import Slot, fill_slots, join_adjacent
from cfbench.editors.writing import Asking, Writer
from cfbench.models.batching import in_passes
from cfbench.models.hardware import Hardware
from cfbench.models.reading import Readers


class CausalEditor(Editor):
    form: CausalFormat

    def __init__(self, model: Any, form: CausalFormat, spec: EditorSpec, hardware: Hardware) -> None:
        super().__init__(model, form, spec, hardware)
        self.readers = Readers(model, form.tokenizer, form.capacity)
        self._budget = hardware.budget("decoding" if self.readers.shares else "forward")

    def rewrite(self, drafts: list[Draft]) -> list[str]:
        # The masked text is held once, and the written one for each view and beam.
        held = [one.context.length + len(one.tokens) * (1 + len(one.labels) * self.rows_per_view) for one in drafts]
        return [text for texts in in_passes(self.rewrite_batch, drafts, held, self._budget, False) for text in texts]

    @property
    def rows_per_view(self) -> int:
        return 1

    def openings(self, draft: Draft, pieces: list[Piece]) -> list[list[int]]:
        """What the editor reads before it writes, under each of the draft's labels."""
        masked = [self.form.mask if piece.slot else id_ for piece in pieces for id_ in piece.ids]
        return [self.form.opening(masked, label, draft.context) for label in draft.labels]

    def rewrite_batch(self, drafts: list[Draft]) -> list[str]:
        fills: list[dict[Slot, str]] = [{} for _ in drafts]
        self._run([self._write(draft, own) for draft, own in zip(drafts, fills, strict=True)])
        return [fill_slots(draft.text, list(own), list(own.values())) for draft, own in zip(drafts, fills, strict=True)]

    def _run(self, writers: Sequence[Asking[None]]) -> None:
        """A pass for each round of questions. The kept text up to a slot is read in the pass that asks about it."""
        reader = self.readers.fastest(self.form.longest_row)
        answered: dict[Asking[None], Any] = dict.fromkeys(writers)
        while True:
            asked = {}
            for writer, own in answered.items():
                with suppress(StopIteration):
                    asked[writer] = writer.send(own)
            if not asked:
                return
            questions = [question for own in asked.values() for question in own]
            answers = iter(answer(reader, questions, self.spec.guidance, self.spec.beams))
            answered = {writer: [next(answers) for _ in own] for writer, own in asked.items()}

    def _write(self, draft: Draft, fills: dict[Slot, str]) -> Asking[None]:
        """Go through one text, and put each slot's new words in `fills`."""
        pieces = self.lay_out(draft.tokens, join_adjacent(draft.text, draft.slots))
        openings = self.openings(draft, pieces)
        kept = [id_ for piece in pieces if not piece.slot for id_ in piece.ids]
        writer = Writer(self.vocabulary, self.spec, openings, kept)
        room = self.form.capacity - max(map(len, openings))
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
