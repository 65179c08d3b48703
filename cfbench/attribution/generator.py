"""Generators: masked language models that replace a text's units for a sampling method such as LIME."""

import dataclasses
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from cfbench.attribution.item import Item
from cfbench.config.profile import GeneratorSpec
from cfbench.config.task import Task
from cfbench.core.text import Fields, Unit, editable
from cfbench.editors.formats import Context, Format, MaskedFormat
from cfbench.editors.guidance import to_host
from cfbench.editors.loading import load_with_format
from cfbench.editors.masked import MaskedModel
from cfbench.editors.scripts import as_typed, commonest_script
from cfbench.editors.slots import Slot, fill_slots, is_inside_word
from cfbench.editors.vocabulary import Vocabulary
from cfbench.models.batching import on_device
from cfbench.models.hardware import Hardware
from cfbench.models.tokens import token_units

TRIES = 8  # at top-p 0.95, all of them fail once in 25 billion draws


class TokenSlot(NamedTuple):
    """What one pass fills: a token, or the few that spell one character."""

    field: str
    slot: Slot
    ids: list[int]
    unit: int | None


class Layout:
    def __init__(self, fields: Fields, units: Sequence[Unit], form: Format, vocabulary: Vocabulary) -> None:
        self.fields = fields
        self.places: list[TokenSlot] = []  # in the text's order
        self.extents: dict[str, range] = {}  # each field's places
        for field, text in editable(fields).items():
            numbers = [i for i, unit in enumerate(units) if unit.field == field]
            starts, ends = [units[i].start for i in numbers], [units[i].end for i in numbers]
            tokens = vocabulary.parted(text, form.tokens(text), {*starts, *ends})
            first, script = len(self.places), commonest_script(text)
            spans = ((i, max(0, token.start), token.end) for i, token in enumerate(tokens))
            for own, positions in token_units(field, text, spans):
                is_subword = is_inside_word(text, own.start) or is_inside_word(text, own.end)
                slot = Slot(own.start, own.end, own.text, (), commonest_script(own.text) or script, is_subword)
                k = bisect_right(starts, own.start) - 1
                unit = numbers[k] if k >= 0 and own.end <= ends[k] else None
                self.places.append(TokenSlot(field, slot, [tokens[i].id for i in positions], unit))
            self.extents[field] = range(first, len(self.places))

    def text_with(self, fills: Mapping[int, str], places: Iterable[int]) -> Fields:
        """The fields with these places, which are in order, filled."""
        own: dict[str, list[int]] = {field: [] for field in self.fields}
        for i in places:
            own[self.places[i].field].append(i)
        return {
            field: fill_slots(text, [self.places[i].slot for i in own[field]], [fills[i] for i in own[field]])
            for field, text in self.fields.items()
        }


@dataclass
class Variant:
    """One text with some of its units filled anew."""

    layout: Layout
    places: list[int]  # those to fill, in order
    label: int
    seeds: np.ndarray  # one for each place
    subject: int | None = None  # the unit without whose change the variant is of no use
    tokens: dict[int, int] = dataclasses.field(default_factory=dict)  # by place
    fills: dict[int, str] = dataclasses.field(default_factory=dict)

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


class FillQuery(NamedTuple):
    row: list[int]
    position: int
    place: TokenSlot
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
            distinct: dict[Any, FillQuery] = {}
            for item, variant in going:
                question = self._question(variant, at)
                item.predictor.usage[id(item.encoded)]["generator"] += len(question.row)
                key = (id(question.place), question.position, *question.row)
                distinct.setdefault(key, question).askers.append(variant)
            questions = list(distinct.values())
            draw = partial(self._draw, top_p, unique)
            drawn = iter(to_host(torch.cat(self._model.in_batches(draw, questions, [len(q.row) for q in questions]))))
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

    def _question(self, variant: Variant, at: int) -> FillQuery:
        """About this place, with a window's worth of that field around it."""
        layout, window = variant.layout, self._form.window
        own = layout.extents[layout.places[at].field]
        left, right = variant.ids(range(own.start, at)), variant.ids(range(at + 1, own.stop))
        left = left[-max(window // 2, window - 1 - len(right)) :]
        context = Context(variant.ids(range(own.start)), variant.ids(range(own.stop, len(layout.places))))
        row, offset = self._form.row([*left, self._form.mask, *right][:window], variant.label, context)
        return FillQuery(row, offset + len(left), layout.places[at], [])

    def _draw(self, top_p: float, unique: bool, questions: list[FillQuery]) -> Sequence[torch.Tensor]:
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

    def _allowed(self, place: TokenSlot, unique: bool) -> np.ndarray:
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

    def _spell(self, place: TokenSlot, token: int) -> str:
        return place.slot.text if [token] == place.ids else self._vocabulary.spell(place.slot, [token])


def new_seeds(rng: np.random.Generator, draws: int) -> np.ndarray:
    """(draws, 8): 256 bits for each."""
    return rng.integers(2**32, size=(draws, 8), dtype=np.uint32)


def draw_tokens(probabilities: torch.Tensor, seeds: Sequence[np.ndarray], top_p: float) -> torch.Tensor:
    """(rows,) from `probabilities` (rows, vocabulary) and a seed for each row. A `top_p` of 0 is greedy.

    The nucleus is the fewest likeliest tokens that reach `top_p`. Drawing from all tokens until one lies in it spares
    sorting the vocabulary. Where no try does, the likeliest token is taken.
    """
    chosen = probabilities.argmax(-1)
    if top_p:
        is_open = torch.ones_like(chosen, dtype=torch.bool)
        for token in _tries(probabilities, seeds).T:
            own = probabilities.gather(1, token[:, None])
            likelier = (probabilities * (probabilities > own)).sum(-1)
            fits = is_open & (likelier < top_p) & (own[:, 0] > 0)
            chosen, is_open = torch.where(fits, token, chosen), is_open & ~fits
            if chosen.is_cpu and not is_open.any():  # asking a GPU would wait for it
                break
    return chosen


def _tries(probabilities: torch.Tensor, seeds: Sequence[np.ndarray]) -> torch.Tensor:
    """(rows, TRIES), by halving the vocabulary again and again, with a new random number each time.

    One number on the cumulative sum would be simpler, but rounding shifts all its thousands of borders, and here only
    those along one path.
    """
    size = probabilities.shape[1]
    depth = (size - 1).bit_length()
    levels = [F.pad(probabilities, (0, 2**depth - size))]  # the tokens, their pairs' sums, and so on up to the halves'
    while levels[-1].shape[1] > 2:
        levels.append(levels[-1][:, ::2] + levels[-1][:, 1::2])
    uniforms = np.stack([np.random.default_rng(seed).random((depth, TRIES), np.float32) for seed in seeds], axis=1)
    node = torch.zeros(len(seeds), TRIES, dtype=torch.long, device=probabilities.device)
    for sums, uniform in zip(levels[::-1], on_device(torch.from_numpy(uniforms), node.device), strict=True):
        left, right = sums.gather(1, 2 * node), sums.gather(1, 2 * node + 1)
        node = 2 * node + (uniform * (left + right) < right)
    return node


def load_generator(spec: GeneratorSpec, name: str, task: Task, hardware: Hardware) -> tuple[Generator, str]:
    model, form, weights = load_with_format(spec, name, task, hardware)
    return Generator(model, form, hardware), weights
