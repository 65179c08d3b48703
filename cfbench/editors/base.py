"""What all editors share: cutting a request into windows, and putting the rewritten windows back."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cfbench.config.profile import EditorSpec
from cfbench.editors.formats import Format
from cfbench.editors.slots import Slot, find_slots, word_starts
from cfbench.editors.vocabulary import Vocabulary
from cfbench.models.hardware import Hardware
from cfbench.models.tokens import Token
from cfbench.text import Fields, Unit, spans_in, splice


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
    slots: list[Slot]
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
        drafts: list[Draft] = []
        places: dict[tuple[int, str], list[tuple[int, int]]] = {}
        for number, request in enumerate(requests):
            labels = (request.toward, request.away_from) if self.spec.guidance else (request.toward,)
            for field, text in request.fields.items():
                spans = spans_in(field, request.selected)
                places[number, field] = []
                for start, end in windows(text, self.form.tokens(text), self.form.window):
                    window = text[start:end]
                    if slots := find_slots(window, [(a - start, b - start) for a, b in spans]):
                        places[number, field].append((start, end))
                        drafts.append(Draft(window, slots, labels))
        rewritten = iter(self.rewrite(drafts))
        edits: list[Fields] = [{} for _ in requests]
        for (number, field), spans in places.items():
            edits[number][field] = splice(requests[number].fields[field], spans, [next(rewritten) for _ in spans])
        return edits

    def lay_out(self, text: str, slots: Sequence[Slot]) -> list[Piece]:
        """The text's tokens, parted at the slots. A slot that no word of the vocabulary can fill is left as text."""
        tokens = self.form.tokens(text)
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
