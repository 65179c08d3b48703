"""The thesis's generator: a masked language model replaces units from left to right, one of its tokens a pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from cfbench.attribution.item import Item
from cfbench.editors.formats import Context, MaskedFormat
from cfbench.editors.guidance import fetched
from cfbench.editors.masked_model import MaskedModel
from cfbench.editors.scripts import as_typed
from cfbench.editors.vocabulary import Vocabulary
from cfbench.models.batching import on_device
from cfbench.models.hardware import Hardware
from cfbench.perturbing.layout import Layout, Place
from cfbench.perturbing.nucleus import draw_tokens, new_seeds
from cfbench.text import Fields


@dataclass
class Variant:
    """One text with some of its units filled anew."""

    layout: Layout
    places: list[int]  # those to fill, in order
    label: int
    seeds: np.ndarray  # one for each place
    subject: int | None = None  # the unit without whose change the variant is of no use
    tokens: dict[int, int] = field(default_factory=dict)  # by place
    fills: dict[int, str] = field(default_factory=dict)

    @property
    def next_place(self) -> int | None:
        return self.places[len(self.tokens)] if len(self.tokens) < len(self.places) else None

    def put(self, at: int, token: int, fill: str) -> None:
        self.tokens[at], self.fills[at] = token, fill
        places = self.layout.places
        if self.subject is not None and places[at].unit == self.subject:
            own = [i for i in self.places if places[i].unit == self.subject]
            if all(self.fills.get(i) == places[i].slot.text for i in own):
                self.places = self.places[: len(self.tokens)]

    def fields(self, replaced: np.ndarray | None = None) -> Fields:
        """The text. With `replaced` (units,), the units outside that mask are restored."""
        places = self.layout.places
        return self.layout.text_with(
            self.fills, [i for i in self.places if replaced is None or replaced[places[i].unit]]
        )

    def ids(self, places: range) -> list[int]:
        original = self.layout.places
        return [id_ for i in places for id_ in ([self.tokens[i]] if i in self.tokens else original[i].ids)]


class Question(NamedTuple):
    row: list[int]
    position: int
    place: Place
    askers: list[Variant]  # those whose texts are still the same


class Generator:
    def __init__(self, model: Any, form: MaskedFormat, hardware: Hardware) -> None:
        self._form, self._model = form, MaskedModel(model, form, hardware)
        self._vocabulary = Vocabulary(form.tokenizer, len(model.get_output_embeddings().weight))

    @torch.no_grad()
    def fill(
        self,
        items: Sequence[Item],
        masks: Sequence[np.ndarray],
        top_p: float = 0.95,
        unique: bool = False,
        subjects: Sequence[np.ndarray] = (),
    ) -> list[list[Variant]]:
        """For each item, a variant for each row of its mask (rows, units) of the units to replace.

        Only the place being filled is masked; those after it still show the original. `unique` forbids the original
        token, and a `top_p` of 0 is greedy. The label of a `cmlm` and the draws come from the item's `rng`.
        `subjects` may name a unit for each row: where it gets its own text back, the places after it are not filled.
        """
        variants = [self._variants(item, mask) for item, mask in zip(items, masks, strict=True)]
        for own, units in zip(variants, subjects, strict=False):
            for variant, unit in zip(own, units.tolist(), strict=True):
                variant.subject = unit
        owned = [(item, variant) for item, own in zip(items, variants, strict=True) for variant in own]
        # Place by place, so that all who ask the same question ask it together.
        for at in sorted({at for _, variant in owned for at in variant.places}):
            if not (going := [(item, variant) for item, variant in owned if variant.next_place == at]):
                continue
            distinct: dict[Any, Question] = {}
            for item, variant in going:
                question = self._question(variant, at)
                item.predictor.ledger[id(item.encoded)]["generator"] += len(question.row)
                key = (id(question.place), question.position, *question.row)
                distinct.setdefault(key, question).askers.append(variant)
            questions = list(distinct.values())
            draw = partial(self._draw, top_p, unique)
            drawn = iter(fetched(torch.cat(self._model.in_batches(draw, questions, [len(q.row) for q in questions]))))
            for question in questions:
                for variant in question.askers:
                    token = int(next(drawn))
                    variant.put(at, token, self._spell(question.place, token))
        return variants

    def _variants(self, item: Item, masks: np.ndarray) -> list[Variant]:
        layout = Layout(item.fields, item.units, self._form, self._vocabulary)
        variants = []
        for mask in masks.tolist():
            places = [i for i, place in enumerate(layout.places) if place.unit is not None and mask[place.unit]]
            label = int(item.rng.integers(self._form.label_count))
            variants.append(Variant(layout, places, label, new_seeds(item.rng, len(places))))
        return variants

    def _question(self, variant: Variant, at: int) -> Question:
        """About this place, with a window's worth of that field around it."""
        layout, window = variant.layout, self._form.window
        own = layout.extents[layout.places[at].field]
        left, right = variant.ids(range(own.start, at)), variant.ids(range(at + 1, own.stop))
        left = left[-max(window // 2, window - 1 - len(right)) :]
        context = Context(variant.ids(range(own.start)), variant.ids(range(own.stop, len(layout.places))))
        row, offset = self._form.row([*left, self._form.mask, *right][:window], variant.label, context)
        return Question(row, offset + len(left), layout.places[at], [])

    def _draw(self, top_p: float, unique: bool, questions: list[Question]) -> Sequence[torch.Tensor]:
        """For each question (askers,): a token, or NaN where the model's numbers are none."""
        logits = self._model.logits([q.row for q in questions], [(i, q.position) for i, q in enumerate(questions)])
        allowed = on_device(
            torch.from_numpy(np.stack([self._allowed(q.place, unique) for q in questions])), logits.device
        )
        probabilities = logits.masked_fill(~allowed, -torch.inf).softmax(-1)
        owners = [i for i, question in enumerate(questions) for _ in question.askers]
        seeds = [one.seeds[len(one.tokens)] for question in questions for one in question.askers]
        drawn = []
        for first in range(0, len(owners), step := max(len(questions), 64)):  # a question may have thousands of askers
            own = probabilities[on_device(owners[first : first + step], logits.device)]
            tokens = draw_tokens(own, seeds[first : first + step], top_p)
            drawn.append(tokens + 0 * own[:, 0])
        return torch.cat(drawn).split([len(question.askers) for question in questions])

    def _allowed(self, place: Place, unique: bool) -> np.ndarray:
        """A token of the place's kind, since the spaces around it stay. A whole word may also become a mark."""
        vocabulary = self._vocabulary
        allowed = vocabulary.words_for(place.slot, place.ids)
        if not (place.slot.is_subword and allowed.any()):
            allowed |= vocabulary.marks
        own = [id_ for id_ in place.ids[:1] if len(place.ids) == 1 and vocabulary.ordinary[id_]]
        allowed[own] = not unique
        if unique:
            allowed[vocabulary.spelling(place.slot.text) + vocabulary.spelling(as_typed(place.slot.text))] = False
        return allowed

    def _spell(self, place: Place, token: int) -> str:
        return place.slot.text if [token] == place.ids else self._vocabulary.spell(place.slot, [token])
