"""Which models may run code of their own. Only the user's flag says so: no task or profile file can."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_trusted: ContextVar[frozenset[str]] = ContextVar("trusted", default=frozenset())


@contextmanager
def trusting(names: Iterable[str]) -> Iterator[None]:
    earlier = _trusted.get()
    _trusted.set(frozenset(names))
    try:
        yield
    finally:
        _trusted.set(earlier)


def is_trusted(name: str) -> bool:
    return name in _trusted.get()
