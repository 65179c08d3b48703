"""From a field's tokens to its units."""

from collections.abc import Iterable

import regex

from cfbench.text import Unit

_CHARACTER = regex.compile(r"\X")  # as a reader sees it: a letter with its accents, a whole emoji


def token_units(field: str, text: str, tokens: Iterable[tuple[int, int, int]]) -> list[tuple[Unit, list[int]]]:
    """Each unit with its tokens' positions, from (position, start, end) of each token.

    A unit is one token, joined with its neighbours where it holds only space or part of a character.
    """
    character_at = [match.span() for match in _CHARACTER.finditer(text) for _ in match[0]]
    groups: list[tuple[int, int, list[int]]] = []
    spaces: list[int] = []
    for position, start, end in tokens:
        piece = text[start:end]
        if not piece.strip():
            spaces.append(position)
            continue
        start = character_at[end - len(piece.lstrip())][0]
        end = character_at[end - len(piece) + len(piece.rstrip()) - 1][1]
        positions, spaces = [*spaces, position], []
        if groups and start < groups[-1][1]:
            start, earlier_end, earlier = groups.pop()
            end, positions = max(end, earlier_end), earlier + positions
        groups.append((start, end, positions))
    if groups:
        groups[-1][2].extend(spaces)
    return [(Unit(field, start, end, text[start:end]), positions) for start, end, positions in groups]
