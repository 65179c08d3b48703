"""What each of an editor's tokens spells, and so which tokens may go in a slot."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import regex

from cfbench.editors.slots import PAUSES, SENTENCE_ENDS, Slot
from cfbench.models.tokens import special_ids

_LETTERS = regex.compile(r"[\p{L}\p{N}\p{M}]+")
_CLITIC = regex.compile(r"['’]\p{L}{1,2}")


class Vocabulary:
    """Every mask here is a boolean array over the model's outputs."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        # A token shows its leading space, or that it continues a word, only when decoded after another.
        anchor = tokenizer.encode("a", add_special_tokens=False)
        skip = len(tokenizer.decode(anchor))
        pairs = [[*anchor, id_] for id_ in range(min(size, len(tokenizer)))]
        decoded = [text[skip:] for text in tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)]
        special = special_ids(tokenizer)
        self.spellings = ["" if id_ in special else text for id_, text in enumerate(decoded)]
        self.spellings += [""] * (size - len(decoded))
        self.is_uncased = tokenizer.encode("A", add_special_tokens=False) == anchor
        self.ordinary = self._where(bool)
        self.words = self._where(lambda text: text[:1] == " " and _LETTERS.fullmatch(text[1:]))
        self.endings = self._where(_LETTERS.fullmatch)  # these continue a word, or follow a bracket or hyphen
        self.finishes_word = self.endings | self._where(_CLITIC.fullmatch)
        self.pauses = self._where(lambda text: text.removeprefix(" ") in PAUSES)
        self.sentence_ends = self._where(lambda text: text.removeprefix(" ") in SENTENCE_ENDS)
        self._folded = [text.casefold() for text in self.spellings]
        self._completing = lru_cache(maxsize=1024)(self._find_completing)

    def openers(self, slot: Slot, original: list[int]) -> np.ndarray:
        """A fresh mask of the tokens that may come first in the slot, whose own tokens are `original`."""
        if slot.text in SENTENCE_ENDS:
            allowed = self.sentence_ends.copy()
        elif not slot.text[0].isalnum():
            allowed = self.words | self.pauses
        elif original and self.endings[original[0]]:
            allowed = self.endings.copy()
        else:
            allowed = self.words.copy()
        if slot.kept:
            return allowed & self._completing(slot.text, slot.kept)
        if original and self.ordinary[original[0]]:
            allowed[original[0]] = True
        return allowed

    def spell(self, slot: Slot, ids: list[int]) -> str:
        """The slot's new text, with its kept letters exactly as they were."""
        word = "".join(self.spellings[id_] for id_ in ids).strip()
        if self.is_uncased:
            if word.lower() == slot.text.lower():
                return slot.text
            word = _in_case_of(slot.text, word)
        if match := slot.kept and _pattern(slot.kept, re.IGNORECASE).fullmatch(word):
            return "".join(kept + new for kept, new in zip(slot.kept, [*match.groups(), ""], strict=True))
        return slot.text if slot.kept else word

    def _find_completing(self, word: str, kept: tuple[str, ...]) -> np.ndarray:
        pattern = _pattern(kept, re.IGNORECASE if self.is_uncased else re.NOFLAG)
        # Vocabularies list the "isn" of "isn't" as if it were a word.
        stem = re.split("['’]", word.lower())[0] if re.search("n['’]t$", word.lower()) else None
        part = max(kept, key=len).casefold()  # to pass over nearly all tokens without the pattern
        near = [id_ for id_, text in enumerate(self._folded) if part in text]
        return self._where(lambda text: pattern.fullmatch(text.lstrip()) and text.lstrip().lower() != stem, near)

    def _where(self, test: Callable[[str], object], among: list[int] | None = None) -> np.ndarray:
        mask = np.zeros(len(self.spellings), dtype=bool)
        mask[[id_ for id_ in (range(len(mask)) if among is None else among) if test(self.spellings[id_])]] = True
        return mask


def _pattern(kept: tuple[str, ...], flags: re.RegexFlag) -> re.Pattern[str]:
    return re.compile("(.*)".join(map(re.escape, kept)), flags)


def _in_case_of(original: str, word: str) -> str:
    if len(original) > 1 and original.isupper():
        return word.upper()
    return word.capitalize() if original[0].isupper() else word
