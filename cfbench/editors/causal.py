"""The `causal` editor, which writes the text again under constrained or free decoding."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from cfbench.config.profile import EditorSpec
from cfbench.editors.base import Draft, Editor, Piece
from cfbench.editors.decoding import Asking, Writer, next_log_q, next_tokens
from cfbench.editors.formats import CausalFormat
from cfbench.editors.guidance import guided_scores, to_host
from cfbench.editors.slots import Slot, fill_slots, join_adjacent
from cfbench.models.batching import in_passes, on_device
from cfbench.models.hardware import Hardware
from cfbench.models.readers import Readers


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
            answers = iter(next_tokens(reader, questions, self.spec.guidance, self.spec.beams))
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


class Beam(NamedTuple):
    draft: int
    ids: list[int]
    score: float

    @property
    def mean_score(self) -> float:
        return self.score / len(self.ids)


class FreeEditor(CausalEditor):
    @property
    def rows_per_view(self) -> int:
        return self.spec.beams

    def rewrite_batch(self, drafts: list[Draft]) -> list[str]:
        layouts = [self.lay_out(draft.tokens, join_adjacent(draft.text, draft.slots)) for draft in drafts]
        openings = [self.openings(draft, pieces) for draft, pieces in zip(drafts, layouts, strict=True)]
        longest = [self._longest(pieces, rows) for pieces, rows in zip(layouts, openings, strict=True)]
        reader = self.readers.fastest(self.form.longest_row)
        beams = [Beam(i, [], 0.0) for i in range(len(drafts))]
        finished: list[list[Beam]] = [[] for _ in drafts]
        while beams:
            log_q = next_log_q(reader, [opening + beam.ids for beam in beams for opening in openings[beam.draft]])
            extensions, beams = self._extensions(beams, log_q.unflatten(0, (len(beams), -1))), []
            for number, candidates in extensions.items():
                # A finished beam keeps its place, so the search narrows until all have finished.
                for beam in candidates[: self.spec.beams - len(finished[number])]:
                    is_done = beam.ids[-1] == self.form.end or len(beam.ids) >= longest[number]
                    (finished[number] if is_done else beams).append(beam)
        best = [max(done, key=lambda beam: beam.mean_score).ids for done in finished]
        return [self.form.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in best]

    def _longest(self, pieces: list[Piece], openings: list[list[int]]) -> int:
        wanted = 1 + sum(len(piece.ids) + (self.spec.extra_tokens if piece.slot else 0) for piece in pieces)
        return min(wanted, self.form.capacity - max(map(len, openings)))

    def _extensions(self, beams: list[Beam], log_q: torch.Tensor) -> dict[int, list[Beam]]:
        """For each draft its beams with their best next tokens, best first. `log_q` is (beams, views, vocabulary)."""
        tokens = self.vocabulary.ordinary.copy()
        tokens[self.form.end] = bool(beams[0].ids)
        allowed = on_device(torch.from_numpy(tokens), log_q.device)
        if self.spec.guidance:
            scores = guided_scores(log_q[:, 0], log_q[:, -1], allowed, self.spec.guidance).log_softmax(-1)
        else:
            scores = log_q[:, 0].masked_fill(~allowed, -math.inf)
        best = scores.topk(min(self.spec.beams, scores.shape[-1]))
        extensions: dict[int, list[Beam]] = {}
        for beam, found in zip(beams, to_host(torch.stack([best.indices.float(), best.values], -1)), strict=True):
            longer = [Beam(beam.draft, [*beam.ids, int(token)], beam.score + score) for token, score in found]
            extensions.setdefault(beam.draft, []).extend(one for one in longer if one.score > -math.inf)
        return {number: sorted(found, key=lambda beam: -beam.score) for number, found in extensions.items()}
