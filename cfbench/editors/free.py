"""The `causal` editor under free decoding, as in the paper: a beam search in which anything may change."""

import math
from typing import NamedTuple

import torch

from cfbench.editors.base import Draft, Piece
from cfbench.editors.causal import CausalEditor
from cfbench.editors.decoding import Decoder
from cfbench.editors.guidance import guided_scores
from cfbench.editors.slots import join_adjacent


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
        layouts = [self.lay_out(draft.text, join_adjacent(draft.text, draft.slots)) for draft in drafts]
        openings = [self.openings(draft, pieces) for draft, pieces in zip(drafts, layouts, strict=True)]
        longest = [self._longest(pieces, rows) for pieces, rows in zip(layouts, openings, strict=True)]
        decoder = Decoder(self.model, len(drafts[0].labels))
        log_qs = decoder.start([row for rows in openings for row in rows])
        beams = [Beam(i, [], 0.0) for i in range(len(drafts))]
        finished: list[list[Beam]] = [[] for _ in drafts]
        while True:
            going_on = []
            for number, candidates in self._extensions(beams, log_qs).items():
                # A finished beam keeps its place, so the search narrows until all have finished.
                for parent, beam in candidates[: self.spec.beams - len(finished[number])]:
                    if beam.ids[-1] == self.form.end or len(beam.ids) >= longest[number]:
                        finished[number].append(beam)
                    else:
                        going_on.append((parent, beam))
            if not going_on:
                break
            beams = [beam for _, beam in going_on]
            decoder.keep([parent for parent, _ in going_on])
            log_qs = decoder.step([beam.ids[-1] for beam in beams], range(len(beams)))
        best = [max(done, key=lambda beam: beam.mean_score).ids for done in finished]
        return [self.form.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in best]

    def _longest(self, pieces: list[Piece], openings: list[list[int]]) -> int:
        wanted = 1 + sum(len(piece.ids) + (self.spec.extra_tokens if piece.slot else 0) for piece in pieces)
        return min(wanted, self.form.capacity - max(map(len, openings)))

    def _extensions(self, beams: list[Beam], log_qs: torch.Tensor) -> dict[int, list[tuple[int, Beam]]]:
        """For each draft its beams' best next tokens, best first, as (parent's number, longer beam)."""
        allowed = self.vocabulary.ordinary.clone()
        allowed[self.form.end] = bool(beams[0].ids)
        if self.spec.guidance:
            scores = guided_scores(log_qs, allowed, self.spec.guidance).log_softmax(-1)
        else:
            scores = log_qs[:, 0].masked_fill(~allowed, -math.inf)
        best = scores.topk(min(self.spec.beams, scores.shape[-1]))
        extensions: dict[int, list[tuple[int, Beam]]] = {}
        for parent, beam in enumerate(beams):
            for score, token in zip(best.values[parent].tolist(), best.indices[parent].tolist(), strict=True):
                if score != -math.inf:
                    longer = Beam(beam.draft, [*beam.ids, token], beam.score + score)
                    extensions.setdefault(beam.draft, []).append((parent, longer))
        return {number: sorted(found, key=lambda pair: -pair[1].score) for number, found in extensions.items()}
