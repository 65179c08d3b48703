"""How a masked text and a label's cue are laid out for an editor. Training and editing use the same layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cfbench.config.profile import EditorSpec, GeneratorSpec
from cfbench.config.task import Task
from cfbench.core.errors import UserError
from cfbench.core.text import Fields
from cfbench.models.loading import context_window
from cfbench.models.tokens import TextTokenizer, Token

MASK = "<mask>"
SEPARATOR = "<counterfactual>"


class Cues(NamedTuple):
    """One of each for every label."""

    before: Sequence[str]
    between: Sequence[str] = ()  # the texts of a pair; an empty one is the model's own separator

    @property
    def words(self) -> list[str]:
        return [*self.before, *self.between]


def cues_for(spec: EditorSpec | GeneratorSpec, task: Task) -> Cues:
    """A pair's label is a relation, which words such as "No," between its texts say best."""
    is_pair = len(task.columns) > 1
    if spec.kind == "mlm":
        return Cues([""], [""] * is_pair)
    own = [task.cues.get(label, "") if isinstance(spec, EditorSpec) else "" for label in task.labels]
    if spec.kind == "prompted":
        return Cues([""] * len(own), own) if is_pair else Cues(own)
    return Cues([f"{label}:" for label in task.labels], own if is_pair else ())


class Context(NamedTuple):
    """The tokens of the fields before and after the one that is being edited."""

    before: Sequence[int] = ()
    after: Sequence[int] = ()

    @property
    def length(self) -> int:
        return len(self.before) + len(self.after)


ALONE = Context()


class Format:
    mask: int
    window: int  # the most tokens of one field at once

    def __init__(self, tokenizer: Any, cues: Cues, separator: list[int] | None = None) -> None:
        self.tokenizer = tokenizer
        self._text = TextTokenizer(tokenizer)
        self._before, self._after = self._text.frame()
        plain = separator or self._text.ids("\n")
        self._links = [self._text.ids(f" {link}") if link else plain for link in cues.between]

    def tokens(self, text: str) -> list[Token]:
        """After a space, so that the first word is spelled like any other."""
        return self._text.tokens(f" {text}", offset=-1)

    def context(self, fields: Fields, field: str) -> Context:
        texts, own = list(fields.values()), list(fields).index(field)
        sides = (" ".join(side) for side in (texts[:own], texts[own + 1 :]))
        return Context(*([token.id for token in self.tokens(side)] if side else [] for side in sides))

    def _in_context(self, masked: Sequence[int], label: int, context: Context) -> tuple[list[int], int]:
        link = self._links[label] if self._links else []
        before = [*context.before[-self.window :], *link] if context.before else []
        after = [*link, *context.after[: self.window]] if context.after else []
        return [*before, *masked, *after], len(before)

    def _set_window(self, wanted: int, room: int, copies: int) -> None:
        """`room` must hold so many `copies` of a window, and the fields beside it."""
        if self._links:
            room, copies = room - 2 * max(map(len, self._links)), copies + 2
        if room // copies < 2:
            raise UserError(
                f"{self.tokenizer.name_or_path} has no room for text after a label's cue. Shorten the cues."
            )
        self.window = min(wanted, room // copies)


class MaskedFormat(Format):
    """[CLS] cue, masked text [SEP]"""

    def __init__(self, model: Any, tokenizer: Any, cues: Cues, window: int) -> None:
        super().__init__(tokenizer, cues, None if tokenizer.sep_token_id is None else [tokenizer.sep_token_id])
        self.mask = tokenizer.mask_token_id
        self._openings = [self._before + self._text.ids(cue) for cue in cues.before]
        room = context_window(model, tokenizer) - max(map(len, self._openings)) - len(self._after)
        self._set_window(window, room, 2)  # a token of several punctuation marks may become a mask for each

    @property
    def label_count(self) -> int:
        return len(self._openings)

    def row(self, masked: Sequence[int], label: int, context: Context = ALONE) -> tuple[list[int], int]:
        """The model's input, and where the masked text begins in it."""
        text, offset = self._in_context(masked, label, context)
        return [*self._openings[label], *text, *self._after], len(self._openings[label]) + offset


class CausalFormat(Format):
    """masked text, label, <counterfactual>, the text written out, end of text"""

    def __init__(self, model: Any, tokenizer: Any, cues: Cues, window: int) -> None:
        super().__init__(tokenizer, cues)
        self.mask, separator = tokenizer.convert_tokens_to_ids([MASK, SEPARATOR])
        self.end: int = tokenizer.eos_token_id
        self._closings = [[*self._text.ids(f"\n{cue}"), separator] for cue in cues.before]
        self.capacity = context_window(model, tokenizer)
        # The text comes twice, and may grow the second time.
        self._set_window(window, self.capacity - len(self._before) - max(map(len, self._closings)), 4)
        self.longest_row = min(self.capacity, 8 * self.window)  # a bound that leaves room for a pair's other text

    def opening(self, masked: Sequence[int], label: int, context: Context = ALONE) -> list[int]:
        return [*self._before, *self._in_context(masked, label, context)[0], *self._closings[label]]
