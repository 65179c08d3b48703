"""How a masked text and a label are laid out for an editor. Training and editing both use these."""

from collections.abc import Sequence
from typing import Any

from cfbench.errors import UserError
from cfbench.models.loading import context_window
from cfbench.models.tokens import TextTokenizer, Token

MASK = "<mask>"
SEPARATOR = "<counterfactual>"


class Format:
    mask: int
    window: int  # the most tokens of text at once

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._text = TextTokenizer(tokenizer)
        self._before, self._after = self._text.frame()

    def tokens(self, text: str) -> list[Token]:
        """After a space, so that the first word is spelled like any other."""
        return self._text.tokens(f" {text}", offset=-1)

    def _set_window(self, wanted: int, room: int) -> None:
        if room < 2:
            raise UserError(
                f"{self.tokenizer.name_or_path} has no room for text after a label's cue. Shorten the cues."
            )
        self.window = min(wanted, room)


class MaskedFormat(Format):
    """[CLS] cue, masked text [SEP]"""

    def __init__(self, model: Any, tokenizer: Any, cues: Sequence[str], window: int) -> None:
        super().__init__(tokenizer)
        self.mask = tokenizer.mask_token_id
        self._openings = [self._before + self._text.ids(cue) for cue in cues]
        room = context_window(model, tokenizer) - max(map(len, self._openings)) - len(self._after)
        self._set_window(window, room // 2)  # a token of several punctuation marks may become a mask for each

    def row(self, masked: Sequence[int], label: int) -> tuple[list[int], int]:
        """The model's input, and where the text begins in it."""
        return [*self._openings[label], *masked, *self._after], len(self._openings[label])


class CausalFormat(Format):
    """masked text, label, <counterfactual>, the text written out, end of text"""

    def __init__(self, model: Any, tokenizer: Any, cues: Sequence[str], window: int) -> None:
        super().__init__(tokenizer)
        self.mask, separator = tokenizer.convert_tokens_to_ids([MASK, SEPARATOR])
        self.end: int = tokenizer.eos_token_id
        self._closings = [[*self._text.ids(f"\n{cue}"), separator] for cue in cues]
        self.capacity = context_window(model, tokenizer)
        # The text comes twice, and may grow the second time.
        self._set_window(window, (self.capacity - len(self._before) - max(map(len, self._closings))) // 4)

    def opening(self, masked: Sequence[int], label: int) -> list[int]:
        return [*self._before, *masked, *self._closings[label]]
