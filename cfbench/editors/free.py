"""The `causal` editor under free decoding, as in the paper: a beam search in which anything may change."""

import math
from typing import NamedTuple

import torch

from cfbench.editors.base import Draft, Piece
from cfbench.editors.causal import CausalEditor
from cfbench.editors.decoding import next_log_q
from cfbench.editors.guidance import fetched, guided_scores
from cfbench.editors.slots import join_adjacent
from cfbench.models.batching import on_device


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
        for beam, found in zip(beams, fetched(torch.stack([best.indices.float(), best.values], -1)), strict=True):
            longer = [Beam(beam.draft, [*beam.ids, int(token)], beam.score + score) for token, score in found]
            extensions.setdefault(beam.draft, []).extend(one for one in longer if one.score > -math.inf)
        return {number: sorted(found, key=lambda beam: -beam.score) for number, found in extensions.items()}
