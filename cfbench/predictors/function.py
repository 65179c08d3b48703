"""A plain function from texts to probabilities as the predictor."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from cfbench.core.digests import digest
from cfbench.core.errors import UserError, unknown
from cfbench.core.text import Fields, Unit
from cfbench.models.tokens import segment_starts
from cfbench.predictors.base import REPLACEMENTS, Predictor, without
from cfbench.predictors.encoding import Encoded, Row, refuse_fixed_fields
from cfbench.predictors.user_functions import Function, call_function, strings_in

TEXTS_AT_ONCE = 64
LEAST_PROBABILITY = 1e-300  # so that a certain answer has a finite margin
_TRIAL_TEXTS = ("A good film.", "It was awful, and nobody should buy it.", "The team won 3 to 1.", "no")


class FunctionPredictor(Predictor):
    """Its tokens are characters and its units are words. All that it can do with a unit is to delete it."""

    def __init__(
        self, function: Function, labels: Sequence[str], fields: Sequence[str], batch_size: int | None
    ) -> None:
        self.labels, self.window, self.offsets = list(labels), sys.maxsize, np.zeros(len(labels))
        self.usage = defaultdict(Counter)
        self._function, self._fields, self._batch_size = function, len(fields), batch_size or TEXTS_AT_ONCE
        # A function has no weights. It is identified by its answers to these texts and by the strings in its code,
        # and a set-up adds its answers on the sample (see `setup_of`).
        trial = self.scores([self.encode(dict.fromkeys(fields, text)).row for text in _TRIAL_TEXTS])
        self.identity = {"weights": digest(np.exp(trial).round(4).tolist()), "strings": digest(strings_in(function))}

    @property
    def stand_ins(self) -> dict[str, tuple[str, str]]:
        return dict.fromkeys(REPLACEMENTS, ("deleted", ""))

    def encode(self, fields: Fields) -> Encoded:
        refuse_fixed_fields(fields)
        units, tokens, ids, types = [], [], list[int](), list[int]()
        for number, (field, text) in enumerate(fields.items()):
            starts, reached = segment_starts(text, "word"), 0
            for start, end in zip(starts, starts[1:], strict=False):
                if text[start:end].strip():
                    units.append(Unit(field, start, end, text[start:end]))
                    # With the space before it, unless the next word would then join the one before.
                    first = start if text[end : end + 1].isalnum() else reached
                    tokens.append(list(range(len(ids) + first, len(ids) + end)))
                    reached = end
            ids, types = ids + list(map(ord, text)), types + [number] * len(text)
        return Encoded(
            fields, "\n".join(fields.values()), Row(tuple(ids), (1,) * len(ids), tuple(types)), units, tokens
        )

    def variant(self, encoded: Encoded, keep: Sequence[bool] | np.ndarray, strategy: str) -> Row:
        if strategy not in REPLACEMENTS:
            raise unknown("token strategy", strategy, REPLACEMENTS)
        gone = {i for kept, own in zip(keep, encoded.unit_tokens, strict=True) if not kept for i in own}
        return without(encoded.row, gone)

    def _label_scores(self, rows: Sequence[Row]) -> np.ndarray:
        texts = list(map(self._text, rows))
        distinct = list(dict.fromkeys(texts))
        parts = (distinct[first : first + self._batch_size] for first in range(0, len(distinct), self._batch_size))
        found = dict(
            zip(
                distinct,
                (row for part in parts for row in call_function(self._function, part, self.labels)[0]),
                strict=True,
            )
        )
        return np.log(np.maximum([found[text] for text in texts], LEAST_PROBABILITY))

    def _text(self, row: Row) -> str | tuple[str, ...]:
        pairs = list(zip(row.ids, row.types, strict=True))
        texts = ["".join(chr(id_) for id_, own in pairs if own == field).strip() for field in range(self._fields)]
        return texts[0] if len(texts) == 1 else tuple(texts)

    def _lacks(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            "A plain function has no embeddings, gradients or layers. Use a method that only asks for scores."
        )

    embeddings = stand_in_embedding = gradients = scores_at = features = _features = _lacks
    in_passes = plain_forward = in_plain_passes = _lacks
