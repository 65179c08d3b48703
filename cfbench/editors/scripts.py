"""What an editor must know of writing systems to leave well-formed text."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cache

import regex

NO_SCRIPT, MIXED = "", "mixed"
UNSPACED_SCRIPTS = frozenset({"CJK", "THAI", "LAO", "KHMER", "MYANMAR"})
_SAME_AS = dict.fromkeys(("HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC"), "CJK")
# Marks, and the Thai and Lao vowels that are letters of their own, lean on the consonant before or after them.
_LEANS_BACK = regex.compile(r"[\p{M}ะาำๅະາຳ]")
_LEANS_FORWARD = regex.compile(r"[เ-ไເ-ໄ\p{Canonical_Combining_Class=Virama}]")
# Arabic joins these to the next word: a lone letter other than "and", or the article with at most one letter more.
_ARABIC_PREFIX = regex.compile(r"(?![وآ])\p{Arabic}|([وبفك]?ال|لل)\p{Arabic}?")
_FULL_WIDTH = str.maketrans(",;:!?.", "，；：！？。")


@cache
def _script_of_character(character: str) -> str:
    name = unicodedata.name(character, "UNNAMED").partition(" ")[0]
    has_script = unicodedata.category(character)[0] in "LM" and name not in ("COMBINING", "VARIATION")
    return _SAME_AS.get(name, name) if has_script else NO_SCRIPT


def _scripts(text: str) -> Iterator[str]:
    return filter(None, map(_script_of_character, text))


def script_of(text: str) -> str:
    """That of all its letters, or NO_SCRIPT, or MIXED."""
    scripts = set(_scripts(text)) or {NO_SCRIPT}
    return scripts.pop() if len(scripts) == 1 else MIXED


def commonest_script(text: str) -> str:
    counts = Counter(_scripts(text))
    return max(counts, key=counts.__getitem__, default=NO_SCRIPT)


def can_begin(text: str) -> bool:
    return not _LEANS_BACK.match(text)


def can_end(text: str) -> bool:
    return not _LEANS_FORWARD.match(text[-1:])


def is_prefix(text: str) -> bool:
    return bool(_ARABIC_PREFIX.fullmatch(text)) and text.isalpha()


def folded(text: str) -> str:
    """Equal for spellings that a tokenizer may not tell apart."""
    return unicodedata.normalize("NFKC", text).casefold()


def as_typed(text: str) -> str:
    """With the narrow punctuation that `as_written` widens."""
    return text.translate({wide: narrow for narrow, wide in _FULL_WIDTH.items()})


def as_written(text: str, script: str) -> str:
    """A token's spelling as people write it. SentencePiece narrows Chinese punctuation and splits a Thai vowel."""
    if script == "CJK":
        return regex.sub(r"(?<!\d)\p{P}|\p{P}(?!\d)", lambda mark: mark[0].translate(_FULL_WIDTH), text)
    return regex.sub("\u0e4d([\u0e48-\u0e4b]?)\u0e32", "\\1\u0e33", text) if script == "THAI" else text
