"""Tokenising so that a text which spells a special token, such as `[SEP]`, stays text."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Token(NamedTuple):
    id: int
    start: int
    end: int


def special_ids(tokenizer: Any) -> frozenset[int]:
    added = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    return frozenset(added | set(tokenizer.all_special_ids))


class TextTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.special = special_ids(tokenizer)

    def tokens(self, text: str, offset: int = 0) -> list[Token]:
        """The text's own tokens. None is special, except the unknown token for what the vocabulary lacks."""
        encoding = self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )
        tokens = []
        for id_, (start, end) in zip(encoding["input_ids"], encoding["offset_mapping"], strict=True):
            spelled = id_ in self.special and self.tokenizer.convert_ids_to_tokens(id_) in text[start:end]
            if spelled and end - start > 1:
                # SentencePiece has "</s>" among its ordinary pieces too; single characters can't match it.
                tokens += [token for i in range(start, end) for token in self.tokens(text[i], offset + i)]
            else:
                tokens.append(Token(id_, offset + start, offset + end))
        return tokens

    def ids(self, text: str) -> list[int]:
        return [token.id for token in self.tokens(text)]

    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        encoding = self.tokenizer("a")
        inside = [i for i, sequence in enumerate(encoding.sequence_ids()) if sequence is not None]
        return encoding["input_ids"][: inside[0]], encoding["input_ids"][inside[-1] + 1 :]


def common_prefix_length(first: Iterable[Any], second: Iterable[Any]) -> int:
    length = 0
    for a, b in zip(first, second, strict=False):
        if a != b:
            break
        length += 1
    return length
