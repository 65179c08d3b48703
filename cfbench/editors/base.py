"""What all editors share: cutting a request into windows, and putting the rewritten windows back."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cfbench.config.profile import EditorSpec
from cfbench.core.text import Fields, Unit, editable, spans_in, splice
from cfbench.editors.formats import Context, Format
from cfbench.editors.slots import Slot, find_slots, is_inside_unspaced, word_starts
from cfbench.editors.vocabulary import Vocabulary
from cfbench.models.hardware import Hardware
from cfbench.models.tokens import Token


@dataclass(frozen=True)
class EditRequest:
    fields: Fields
    selected: Sequence[Unit]
    toward: int
    away_from: int


@dataclass(frozen=True)
class Draft:
    """One window of one field."""

    text: str
    tokens: list[Token]
    slots: list[Slot]
    context: Context
    labels: tuple[int, ...]  # a view for each: the wanted label, then under guidance the one to move away from


@dataclass
class Piece:
    """A slot's tokens, or a stretch of tokens between slots."""

    ids: list[int]
    slot: Slot | None = None

    @property
    def length(self) -> int:
        """At least one: a slot has no token of its own where a neighbour's token covers it too."""
        return max(1, len(self.ids))


class Editor(ABC):
    def __init__(self, model: Any, form: Format, spec: EditorSpec, hardware: Hardware) -> None:
        self.model = model
        self.form = form
        self.spec = spec
        self.hardware = hardware
        self.vocabulary = Vocabulary(form.tokenizer, len(model.get_output_embeddings().weight))

    @abstractmethod
    def rewrite(self, drafts: list[Draft]) -> list[str]:
        """Each draft's new text."""

    @torch.no_grad()
    def edit(self, requests: Sequence[EditRequest]) -> list[Fields]:
        """One field after another, each in sight of the others as they then are. Fixed fields are not shown."""
        edits = [editable(request.fields) for request in requests]
        for field in dict.fromkeys(field for edit in edits for field in edit):
            drafted = [self._drafts(request, edit, field) for request, edit in zip(requests, edits, strict=True)]
            rewritten = iter(self.rewrite([draft for own in drafted for draft in own.values()]))
            for edit, own in zip(edits, drafted, strict=True):
                if own:
                    text = splice(edit[field], list(own), [next(rewritten) for _ in own])
                    edit[field] = text if field == next(iter(edit)) else _with_capital(text, edit[field], own)
        return [request.fields | edit for request, edit in zip(requests, edits, strict=True)]

    def _drafts(self, request: EditRequest, fields: Fields, field: str) -> dict[tuple[int, int], Draft]:
        """By the window's span."""
        if not (spans := spans_in(field, request.selected)):
            return {}
        labels = (request.toward, request.away_from) if self.spec.guidance else (request.toward,)
        text, context = fields[field], self.form.context(fields, field)
        drafts = {}
        for start, end in windows(text, self._tokens(text, spans), self.form.window):
            window, own = text[start:end], [(a - start, b - start) for a, b in spans]
            tokens = self._tokens(window, own)
            if slots := find_slots(window, own, {token.start for token in tokens}):
                drafts[start, end] = Draft(window, tokens, slots, context, labels)
        return drafts

    def _tokens(self, text: str, spans: Sequence[tuple[int, int]]) -> list[Token]:
        cuts = {edge for span in spans for edge in span if is_inside_unspaced(text, edge)}
        return self.vocabulary.parted(text, self.form.tokens(text), cuts)

    def lay_out(self, tokens: Sequence[Token], slots: Sequence[Slot]) -> list[Piece]:
        """The tokens, parted at the slots. A slot that no word of the vocabulary can fill is left as text."""
        pieces = [Piece([])]
        i = 0
        for slot in slots:
            own: list[int] = []
            while i < len(tokens) and tokens[i].start < slot.end:
                (own if tokens[i].end > slot.start else pieces[-1].ids).append(tokens[i].id)
                i += 1
            if self.vocabulary.openers(slot, own).any():
                pieces += [Piece(own, slot), Piece([])]
            else:
                pieces[-1].ids += own
        pieces[-1].ids += [token.id for token in tokens[i:]]
        return [piece for piece in pieces if piece.ids or piece.slot]


def _with_capital(text: str, original: str, drafts: dict[tuple[int, int], Draft]) -> str:
    """After its cue, a pair's second text seems to the editor to go on with a sentence."""
    (start, _), draft = next(iter(drafts.items()))
    is_own = start == draft.slots[0].start == 0 and not draft.slots[0].kept
    return text[:1].upper() + text[1:] if is_own and original[0].isupper() else text


def windows(text: str, tokens: Sequence[Token], size: int) -> list[tuple[int, int]]:
    """Spans of at most `size` tokens that cover the text's words, cut at a sentence's end where there is one."""
    starts = word_starts(text) if len(tokens) > size else []
    ends = [token.end for token in tokens]
    cuts = [0]
    while (first := bisect_right(ends, cuts[-1])) + size < len(tokens):
        # The last character that may begin the next window: where the first token that doesn't fit begins.
        limit = max(tokens[first + size].start, cuts[-1] + 1)
        limit += len(text[limit:]) - len(text[limit:].lstrip())
        words = starts[bisect_right(starts, cuts[-1]) : bisect_right(starts, limit)]
        spaced = [start for start in words if text[start - 1].isspace()]
        sentences = [start for start in spaced[len(spaced) // 2 :] if text[:start].rstrip()[-1:] in ".!?"]
        cuts.append((sentences or spaced or words or [limit])[-1])
    return [(a, a + len(text[a:b].rstrip())) for a, b in zip(cuts, [*cuts[1:], len(text)], strict=True)]
