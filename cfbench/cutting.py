"""Cutting a list into consecutive parts."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def cut(work: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Parts whose sizes add up to at most `most`, but never an empty one.

    What is left after any number of parts is cut at the same places, so a resumed run repeats no arithmetic in
    another order.
    """
    part: list[T] = []
    total = 0
    for piece in work:
        own = size(piece)
        if part and total + own > most:
            yield part
            part, total = [], 0
        part.append(piece)
        total += own
    if part:
        yield part
