"""The `cmlm` and `prompted` editors: a masked language model puts one word in each slot."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from cfbench.config.profile import EditorSpec
from cfbench.editors.base import Draft, Editor, Piece
from cfbench.editors.formats import MaskedFormat
from cfbench.editors.guidance import Candidates, best_tokens, to_host
from cfbench.editors.slots import Slot, fill_slots
from cfbench.models import probing
from cfbench.models.batching import map_by_length
from cfbench.models.hardware import Hardware
from cfbench.models.heads import Place, trimmable_projections, trimmed
from cfbench.models.readers import checked_reader

T = TypeVar("T")
R = TypeVar("R")
ROUNDS = 3


class MaskedModel:
    def __init__(self, model: Any, form: MaskedFormat, hardware: Hardware) -> None:
        self._model, self._budget = model, hardware.budget("forward")
        words = [token.id for token in form.tokens(probing.PROBE_TEXT)][: min(16, form.window - 1)]
        rows = [form.row(text, 0)[0] for text in ([*words, form.mask], [form.mask, *words], [form.mask] * 2)]
        with probing.refusing_failures(model):
            self._reader = checked_reader(model, rows, form.tokenizer.pad_token_id or 0)
        one_trimmed_pass = self._reader.optimisations >= {probing.BATCHING, probing.PADDING, probing.TRIMMING}
        self._projections = trimmable_projections(model, rows[-1], 1) if one_trimmed_pass else []

    def in_batches(self, run: Callable[[list[T]], Sequence[R]], work: Sequence[T], tokens: Sequence[int]) -> list[R]:
        return map_by_length(run, work, tokens, self._budget)

    def logits(self, rows: Sequence[Sequence[int]], places: Sequence[Place]) -> torch.Tensor:
        """(places, vocabulary)"""
        with ExitStack() as stack:
            for part in self._projections:
                stack.enter_context(trimmed(self._model, places, part=part))
            return self._reader.logits(rows, places)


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
        return len(self.draft.labels) * (self.draft.context.length + sum(len(piece.ids) for piece in self.pieces))


class MaskedEditor(Editor):
    form: MaskedFormat

    def __init__(self, model: Any, form: MaskedFormat, spec: EditorSpec, hardware: Hardware) -> None:
        super().__init__(model, form, spec, hardware)
        self.masked = MaskedModel(model, form, hardware)

    def rewrite(self, drafts: list[Draft]) -> list[str]:
        fillings = []
        for draft in drafts:
            pieces = self.lay_out(draft.tokens, draft.slots)
            fillings.append(Filling(draft, pieces, {i: piece.slot for i, piece in enumerate(pieces) if piece.slot}))
        rounds_left = ROUNDS
        while unfinished := [filling for filling in fillings if filling.open]:
            proposed = self.masked.in_batches(self._propose, unfinished, [one.tokens() for one in unfinished])
            best = iter(to_host(torch.cat(proposed)))
            for filling in unfinished:
                proposals = [_proposal(i, *next(best)) for i in filling.open]
                self._accept(filling, proposals, math.ceil(len(proposals) / rounds_left))
            rounds_left = max(1, rounds_left - 1)
        return [
            fill_slots(draft.text, draft.slots, [filling.fills.get(slot, slot.text) for slot in draft.slots])
            for draft, filling in zip(drafts, fillings, strict=True)
        ]

    def _propose(self, fillings: list[Filling]) -> Sequence[torch.Tensor]:
        """For each filling (open slots, 3): the best token, its score and its log q."""
        rows: list[list[int]] = []
        places = []
        for filling in fillings:
            masked: list[int] = []
            positions = []
            for i, piece in enumerate(filling.pieces):
                positions += [len(masked)] if i in filling.open else []
                masked += [self.form.mask] if i in filling.open else piece.ids
            views = [self.form.row(masked, label, filling.draft.context) for label in filling.draft.labels]
            places += [(len(rows) + v, offset + at) for at in positions for v, (_, offset) in enumerate(views)]
            rows += [row for row, _ in views]
        log_q = self.masked.logits(rows, places).log_softmax(-1).unflatten(0, (-1, len(fillings[0].draft.labels)))
        choices = [self._choice(filling, i) for filling in fillings for i in filling.open]
        best = best_tokens(log_q[:, 0], log_q[:, -1], choices, self.spec.guidance, 1)[:, 0]
        return best.split([len(filling.open) for filling in fillings])

    def _choice(self, filling: Filling, i: int) -> Candidates:
        slot, pieces = filling.open[i], filling.pieces
        allowed = self.vocabulary.openers(slot, pieces[i].ids)
        before = pieces[i - 1].ids[-1:] if i > 0 and i - 1 not in filling.open else []
        after = pieces[i + 1].ids[:1] if i + 1 < len(pieces) and i + 1 not in filling.open else []
        allowed[before + after] = False  # no "very very"
        if slot.script == "ARABIC":  # most of its words have several tokens, and the first is seldom a word
            allowed &= ~self.vocabulary.prefixes
            allowed[pieces[i].ids[:-1]] = False
        return Candidates(allowed, slot.is_narrow)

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


def _proposal(piece: int, token: float, score: float, log_q: float) -> Proposal:
    return Proposal(log_q, piece, int(token)) if score > -math.inf else Proposal(0.0, piece, None)
