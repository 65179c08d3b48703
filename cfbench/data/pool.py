"""The examples of a split as they are read: without repeats, and no more than a sample can need."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from cfbench.digests import digest
from cfbench.text import Example

PLACES_SHOWN = 20


@dataclass
class Split:
    examples: list[Example]
    excluded: Counter[str]  # reason: rows
    usable: int = 0  # of which `examples` may hold only the first in a seeded order
    places: dict[str, list[str]] = field(default_factory=dict)  # by reason: the first rows of a user's table


class Pool:
    def __init__(self, seed: int | str, most: int | None) -> None:
        self._seed, self._most = seed, most
        self._kept: dict[str, Example] = {}
        self._seen: set[int] = set()
        self._last = ""  # the lot of the last one kept, once some were dropped
        self._excluded: Counter[str] = Counter()
        self._places: defaultdict[str, list[str]] = defaultdict(list)

    def exclude(self, example: Example, reason: str) -> None:
        self._excluded[reason] += 1
        if example.place and len(self._places[reason]) < PLACES_SHOWN:
            self._places[reason].append(example.place)

    def add(self, example: Example) -> None:
        if (number := int(example.id, 16)) in self._seen:
            self.exclude(example, "repeated text")
            if twin := self._kept.get(example.id):
                # Where the twins' labels differ, the file's order must not decide which one stays.
                self._kept[example.id] = min(
                    twin, example, key=lambda one: (one.label is None, digest(one.id, one.label))
                )
            return
        self._seen.add(number)
        if not self._last or _lot(example, self._seed) < self._last:
            self._kept[example.id] = example
        if self._most and len(self._kept) > 2 * self._most:
            first = in_seeded_order(self._kept.values(), self._seed)[: self._most]
            self._kept, self._last = {one.id: one for one in first}, _lot(first[-1], self._seed)

    def split(self) -> Split:
        examples = list(self._kept.values())
        examples = in_seeded_order(examples, self._seed)[: self._most] if self._most else examples
        return Split(examples, self._excluded, len(self._seen), dict(self._places))


def in_seeded_order(examples: Iterable[Example], seed: int | str) -> list[Example]:
    """An order by the texts alone, or by the rows' numbers, so that a small sample is part of every larger one."""
    return sorted(examples, key=lambda example: _lot(example, seed))


def _lot(example: Example, seed: int | str) -> str:
    return digest(seed, example.id if example.row is None else example.row)


def describe_exclusions(excluded: Counter[str], places: dict[str, list[str]] | None = None) -> str:
    parts = []
    for reason, count in excluded.most_common():
        own = (places or {}).get(reason, [])
        parts.append(f"{reason}: {count:,}" + f" ({', '.join(own)}{', …' * (count > len(own))})" * bool(own))
    return "; ".join(parts)
