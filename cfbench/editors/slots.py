"""From selected spans to slots: the words and punctuation marks that an editor may change."""

from collections.abc import Sequence
from dataclasses import dataclass

import regex

from cfbench.text import splice

# What an editor may write. Brackets and quotes come in pairs, which the filler of one slot can't close.
SENTENCE_ENDS = frozenset(".!?。！？؟।")
PAUSES = frozenset(",;:，、،")
# In scripts without spaces each character counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]"
_WORD = regex.compile(
    rf"(?V1){_LETTER}+(?:['’]{_LETTER}+)*"  # film, isn't
    rf"|(?<= )['’]{_LETTER}{{1,2}}(?!{_LETTER})"  # 's, as tokenised corpora set it off
    r"|(?!\s)\X"
)
_RUN_TOGETHER = regex.compile(rf"(?V1){_LETTER}{{2}}")


@dataclass(frozen=True)
class Slot:
    """A word that is selected in whole or part.

    A predictor's token is often part of a word, and new letters glued to the rest rarely spell anything. So a word
    is always replaced by a word, and `kept` says which letters the new one must still have.
    """

    start: int
    end: int
    text: str
    kept: tuple[str, ...] = ()  # the letters before, between and after the selected parts; () if all is selected

    @property
    def is_narrow(self) -> bool:
        """Takes exactly one token, of few: a word with the kept letters, or another mark that ends a sentence."""
        return bool(self.kept) or self.text in SENTENCE_ENDS


def find_slots(text: str, spans: Sequence[tuple[int, int]]) -> list[Slot]:
    slots = []
    for word in _WORD.finditer(text):
        start, end = word.span()
        inside = [edge for a, b in spans if a < end and b > start for edge in (max(a, start), min(b, end))]
        if inside:
            edges = [start, *inside, end]
            kept = tuple(text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
            slots.append(Slot(start, end, word[0], kept if any(kept) else ()))
    return slots


def join_adjacent(text: str, slots: Sequence[Slot]) -> list[Slot]:
    """Slots with at most one space between them become one, unless either is narrow."""
    joined: list[Slot] = []
    for slot in slots:
        if joined and not (slot.is_narrow or joined[-1].is_narrow) and text[joined[-1].end : slot.start] in ("", " "):
            start = joined.pop().start
            slot = Slot(start, slot.end, text[start : slot.end])
        joined.append(slot)
    return joined


def fill_slots(text: str, slots: Sequence[Slot], fills: Sequence[str]) -> str:
    """A word that takes a punctuation mark's place gets the spaces that keep it apart from its neighbours."""
    spaced: list[str] = []
    for i, (slot, fill) in enumerate(zip(slots, fills, strict=True)):
        if fill != slot.text and not slot.kept:
            follows_slot = i > 0 and slots[i - 1].end == slot.start
            before = spaced[-1][-1:] if follows_slot else text[max(0, slot.start - 1) : slot.start]
            if _RUN_TOGETHER.match(before + fill[:1]) or (before in SENTENCE_ENDS | PAUSES and _new_word(slot, fill)):
                fill = f" {fill}"
            if _RUN_TOGETHER.match(fill[-1:] + text[slot.end : slot.end + 1]):
                fill = f"{fill} "
        spaced.append(fill)
    return splice(text, [(slot.start, slot.end) for slot in slots], spaced)


def _new_word(slot: Slot, fill: str) -> bool:
    return fill[:1].isalnum() and not slot.text[0].isalnum()


def word_starts(text: str) -> list[int]:
    return [word.start() for word in _WORD.finditer(text)]
