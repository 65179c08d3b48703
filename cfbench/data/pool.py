"""The examples of a split as they are read: without repeats, and no more than a sample can need."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from cfbench.digests import digest, plain_digest
from cfbench.text import Example, Fields

PLACES_SHOWN = 20


@dataclass
class Split:
    examples: list[Example]
    excluded: Counter[str]  # reason: rows
    usable: int = 0  # of which `examples` may hold only the first in a seeded order
    places: dict[str, list[str]] = field(default_factory=dict)  # by reason: the first rows of a user's table


class Pool:
    """Most rows of a large table never become examples, which is what makes it quick."""

    def __init__(self, seed: int | str, most: int | None) -> None:
        self._seed, self._most = seed, most
        self._kept: dict[str, tuple[str, Example]] = {}  # by id, after its lot
        self._seen: set[int] = set()
        self._last = ""  # the lot of the last one kept, once some were dropped
        self._excluded: Counter[str] = Counter()
        self._places: defaultdict[str, list[str]] = defaultdict(list)

    def exclude(self, place: str, reason: str) -> None:
        self._excluded[reason] += 1
        if place and len(self._places[reason]) < PLACES_SHOWN:
            self._places[reason].append(place)

    def add(self, id_: str, fields: Fields, label: int | None, row: int | None, place: str) -> None:
        if (number := int(id_, 16)) in self._seen:
            self.exclude(place, "repeated text")
            if id_ in self._kept:
                # Where the twins' labels differ, the file's order must not decide which one stays.
                lot, twin = self._kept[id_]
                twins = (twin, Example(fields, label, row))
                self._kept[id_] = lot, min(twins, key=lambda one: (one.label is None, digest(id_, one.label)))
            return
        self._seen.add(number)
        lot = _lot(self._seed, id_, row) if self._most else ""
        if not self._last or lot < self._last:
            self._kept[id_] = lot, Example(fields, label, row)
            if self._most and len(self._kept) > 2 * self._most:
                self._drop_the_rest()

    def split(self) -> Split:
        if self._most and self._kept:
            self._drop_the_rest()
        return Split([one for _, one in self._kept.values()], self._excluded, len(self._seen), dict(self._places))

    def _drop_the_rest(self) -> None:
        first = sorted(self._kept.items(), key=lambda item: item[1][0])[: self._most]
        self._kept, self._last = dict(first), first[-1][1][0]


def in_seeded_order(examples: Iterable[Example], seed: int | str) -> list[Example]:
    """An order by the texts alone, or by the rows' numbers, so that a small sample is part of every larger one."""
    return sorted(examples, key=lambda example: _lot(seed, example.id, example.row))


def _lot(seed: int | str, id_: str, row: int | None) -> str:
    return plain_digest((seed, id_ if row is None else row))


def describe_exclusions(excluded: Counter[str], places: dict[str, list[str]] | None = None) -> str:
    parts = []
    for reason, count in excluded.most_common():
        own = (places or {}).get(reason, [])
        parts.append(f"{reason}: {count:,}" + f" ({', '.join(own)}{', …' * (count > len(own))})" * bool(own))
    return "; ".join(parts)
