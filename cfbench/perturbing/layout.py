"""An example as a generator sees it: its own tokens, each inside at most one of the predictor's units."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cfbench.editors.formats import Format
from cfbench.editors.scripts import commonest_script
from cfbench.editors.slots import Slot, fill_slots, is_inside_word
from cfbench.editors.vocabulary import Vocabulary
from cfbench.predictors.units import token_units
from cfbench.text import Fields, Unit, editable


class Place(NamedTuple):
    """What one pass fills: a token, or the few that spell one character."""

    field: str
    slot: Slot
    ids: list[int]
    unit: int | None


class Layout:
    def __init__(self, fields: Fields, units: Sequence[Unit], form: Format, vocabulary: Vocabulary) -> None:
        self.fields = fields
        self.places: list[Place] = []  # in the text's order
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
                self.places.append(Place(field, slot, [tokens[i].id for i in positions], unit))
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
