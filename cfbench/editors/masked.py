"""The `cmlm` and `prompted` editors: a masked language model puts one word in each slot."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from cfbench.editors.base import Draft, Editor, Piece
from cfbench.editors.formats import MaskedFormat
from cfbench.editors.guidance import candidates
from cfbench.editors.slots import Slot, fill_slots
from cfbench.models.batching import map_by_length, padded, padding_mask
from cfbench.models.heads import logits_at

ROUNDS = 3


class Proposal(NamedTuple):
    sureness: float
    piece: int
    token: int | None  # None leaves the word as it is


@dataclass
class Filling:
    """A draft on its way to being filled."""

    draft: Draft
    pieces: list[Piece]
    open: dict[int, Slot]  # by the number of the piece
    fills: dict[Slot, str] = field(default_factory=dict)

    def tokens(self) -> int:
        return len(self.draft.labels) * sum(len(piece.ids) for piece in self.pieces)


class MaskedEditor(Editor):
    form: MaskedFormat

    def rewrite(self, drafts: list[Draft]) -> list[str]:
        fillings = []
        for draft in drafts:
            pieces = self.lay_out(draft.text, draft.slots)
            fillings.append(Filling(draft, pieces, {i: piece.slot for i, piece in enumerate(pieces) if piece.slot}))
        rounds_left = ROUNDS
        while unfinished := [filling for filling in fillings if filling.open]:
            proposed = map_by_length(self._propose, unfinished, Filling.tokens, self.hardware.fits)
            for filling, proposals in zip(unfinished, proposed, strict=True):
                self._accept(filling, proposals, math.ceil(len(proposals) / rounds_left))
            rounds_left = max(1, rounds_left - 1)
        return [
            fill_slots(draft.text, draft.slots, [filling.fills.get(slot, slot.text) for slot in draft.slots])
            for draft, filling in zip(drafts, fillings, strict=True)
        ]

    def _propose(self, fillings: list[Filling]) -> list[list[Proposal]]:
        """One pass, and a proposal for every open slot."""
        rows: list[list[int]] = []
        places = []
        for filling in fillings:
            masked: list[int] = []
            positions = []
            for i, piece in enumerate(filling.pieces):
                positions += [len(masked)] if i in filling.open else []
                masked += [self.form.mask] if i in filling.open else piece.ids
            views = [self.form.row(masked, label) for label in filling.draft.labels]
            places += [(len(rows) + v, offset + at) for at in positions for v, (_, offset) in enumerate(views)]
            rows += [row for row, _ in views]
        device = self.hardware.device
        ids = padded(rows, self.form.tokenizer.pad_token_id or 0, device)
        row_numbers, at = torch.tensor(places, device=device).T
        logits = logits_at(self.model, row_numbers, at, input_ids=ids, attention_mask=padding_mask(rows, device))
        log_qs = iter(logits.log_softmax(-1).cpu().split(len(fillings[0].draft.labels)))  # each (views, vocabulary)
        return [[self._proposal(filling, i, next(log_qs)) for i in filling.open] for filling in fillings]

    def _proposal(self, filling: Filling, i: int, log_q: torch.Tensor) -> Proposal:
        slot, pieces = filling.open[i], filling.pieces
        allowed = self.vocabulary.openers(slot, pieces[i].ids)
        before = pieces[i - 1].ids[-1:] if i > 0 and i - 1 not in filling.open else []
        after = pieces[i + 1].ids[:1] if i + 1 < len(pieces) and i + 1 not in filling.open else []
        allowed[before + after] = False  # no "very very"
        token = next(iter(candidates(log_q, allowed, self.spec.guidance, 1, slot)), None)
        return Proposal(0.0 if token is None else float(log_q[0, token]), i, token)

    def _accept(self, filling: Filling, proposals: list[Proposal], count: int) -> None:
        """Take the surest proposals, but never two side by side: neither was made knowing the other."""
        taken: set[int] = set()
        for _, i, token in sorted(proposals, key=lambda proposal: -proposal.sureness):
            if len(taken) < count and not taken & {i - 1, i + 1}:
                taken.add(i)
                slot = filling.open.pop(i)
                if token is not None:
                    filling.pieces[i].ids = [token]
                    filling.fills[slot] = self.vocabulary.spell(slot, [token])
