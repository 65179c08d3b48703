"""The rules of writing systems (scripts) that an editor needs in order to write well-formed text.

A script is named by the first word of its letters' Unicode names, such as "LATIN", "THAI" or "CJK".
"""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cache

import regex

NO_SCRIPT, MIXED = "", "mixed"
UNSPACED_SCRIPTS = frozenset({"CJK", "THAI", "LAO", "KHMER", "MYANMAR"})
_SAME_AS = dict.fromkeys(("HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC"), "CJK")
# These characters can't stand without a consonant before or after them: combining marks, and some Thai and Lao vowels.
_NEEDS_PREVIOUS = regex.compile(r"[\p{M}ะาำๅະາຳ]")
_NEEDS_NEXT = regex.compile(r"[เ-ไເ-ໄ\p{Canonical_Combining_Class=Virama}]")
# Arabic joins these to the next word: a single letter other than "and", or the article plus at most one letter.
_ARABIC_PREFIX = regex.compile(r"(?![وآ])\p{Arabic}|([وبفك]?ال|لل)\p{Arabic}?")
_ACCENTS = regex.compile(r"[\u0300-\u036f]")
_FULL_WIDTH = str.maketrans(",;:!?.", "，；：！？。")


@cache
def _script_of_character(character: str) -> str:
    name = unicodedata.name(character, "UNNAMED").partition(" ")[0]
    has_script = unicodedata.category(character)[0] in "LM" and name not in ("COMBINING", "VARIATION")
    return _SAME_AS.get(name, name) if has_script else NO_SCRIPT


def _scripts(text: str) -> Iterator[str]:
    return filter(None, map(_script_of_character, text))


def script_of(text: str) -> str:
    """Return the script of the text's letters: NO_SCRIPT if it has no letters, and MIXED if they differ."""
    scripts = set(_scripts(text)) or {NO_SCRIPT}
    return scripts.pop() if len(scripts) == 1 else MIXED


def commonest_script(text: str) -> str:
    counts = Counter(_scripts(text))
    return max(counts, key=counts.__getitem__, default=NO_SCRIPT)


def can_begin(text: str) -> bool:
    """Return whether the text is well-formed without a character before it."""
    return not _NEEDS_PREVIOUS.match(text)


def can_end(text: str) -> bool:
    """Return whether the text is well-formed without a character after it."""
    return not _NEEDS_NEXT.match(text[-1:])


def is_prefix(text: str) -> bool:
    """Return whether the text is an Arabic prefix, which can't stand as a word."""
    return bool(_ARABIC_PREFIX.fullmatch(text)) and text.isalpha()


def folded(text: str) -> str:
    """Normalise case and Unicode form, so that spellings that a tokenizer may not tell apart compare equal."""
    return unicodedata.normalize("NFKC", text).casefold()


def unaccented(text: str) -> str:
    """Fold the text, and drop the accents of Latin, Greek and Cyrillic letters, as uncased tokenizers do."""
    return folded(text) if text.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFD", folded(text)))


def as_typed(text: str) -> str:
    """Replace full-width punctuation with ASCII, which undoes what `as_written` does to Chinese and Japanese."""
    return text.translate({wide: narrow for narrow, wide in _FULL_WIDTH.items()})


def as_written(text: str, script: str) -> str:
    """Convert a token's spelling to the way in which people write it.

    SentencePiece's normalisation turns full-width punctuation into ASCII, and splits the Thai vowel SARA AM in two.
    """
    if script == "CJK":
        return regex.sub(r"(?<!\d)\p{P}|\p{P}(?!\d)", lambda mark: mark[0].translate(_FULL_WIDTH), text)
    return regex.sub("\u0e4d([\u0e48-\u0e4b]?)\u0e32", "\\1\u0e33", text) if script == "THAI" else text
