"""A causal language model as the predictor."""

from collections.abc import Sequence
from typing import Any

import torch

from cfbench.console import warn
from cfbench.errors import brief
from cfbench.models.hardware import Hardware
from cfbench.models.heads import logits_at
from cfbench.predictors.base import Predictor
from cfbench.predictors.encoding import PromptEncoder, Row
from cfbench.predictors.feeding import Patch
from cfbench.predictors.prefixes import PrefixCache, first_tokens, shared_length

CACHED_TOKEN_COST = 1 / 16  # a cached token is not computed, but each row holds a copy of its keys and values
# The first two begin alike, so that the check uses the cache even where the prompt has no opening.
_TRIAL_TEXTS = ("it is a very good one", "it is a very long one , and not good", "no")


class CausalPredictor(Predictor):
    def __init__(
        self, model: Any, encoder: PromptEncoder, labels: Sequence[str], fields: Sequence[str], hardware: Hardware
    ) -> None:
        super().__init__(model, encoder, labels, hardware)
        self.label_ids = encoder.label_ids(labels, fields)
        if len({ids[0] for ids in self.label_ids}) == len(labels):
            self.label_ids = [ids[:1] for ids in self.label_ids]
        self.sums_log_probabilities = any(len(ids) > 1 for ids in self.label_ids)
        self.window -= max(map(len, self.label_ids)) - 1
        self.prefixes: PrefixCache | None = None
        self._share_prefixes_if_sound([self.encode(dict.fromkeys(fields, text)).row for text in _TRIAL_TEXTS])

    def forward(self, rows: Sequence[Row], patches: Sequence[Patch] = ()) -> torch.Tensor:
        ends = [len(row.ids) - 1 for row in rows]
        if self.sums_log_probabilities:
            return self._summed_log_probabilities(rows, patches, ends)
        return self._logits(rows, patches, list(enumerate(ends)), self._tensor([ids[0] for ids in self.label_ids]))

    def forget(self) -> None:
        if self.prefixes:
            self.prefixes.forget()

    def _summed_log_probabilities(self, rows: Sequence[Row], patches: Sequence[Patch], ends: list[int]) -> torch.Tensor:
        """Each row runs once for each label, with that label's tokens after it."""
        continued = [_continued(row, ids[:-1]) for row in rows for ids in self.label_ids]
        answers = [(end, ids) for end in ends for ids in self.label_ids]
        places = [(i, end + step) for i, (end, ids) in enumerate(answers) for step in range(len(ids))]
        logits = self._logits(continued, [patch for patch in patches for _ in self.label_ids], places)
        wanted = self._tensor([id_ for _, ids in answers for id_ in ids])
        each = logits.log_softmax(-1).gather(1, wanted.unsqueeze(1)).squeeze(1)
        return torch.stack([part.sum() for part in each.split([len(ids) for _, ids in answers])]).view(len(rows), -1)

    def _logits(
        self,
        rows: Sequence[Row],
        patches: Sequence[Patch],
        places: list[tuple[int, int]],
        vocabulary: torch.Tensor | None = None,
    ) -> torch.Tensor:
        first_needed = min([position for _, position in places] + [min(patch.positions) for patch in patches])
        cache, skip = self.prefixes.past(rows, first_needed) if self.prefixes else (None, 0)
        past = {"cache": cache, "use_cache": True} if skip else {"use_cache": False}
        row_numbers, positions = self._tensor(places).T
        with self.feeder.inputs(rows, patches, skip) as inputs:
            return logits_at(self.model, row_numbers, positions - skip, vocabulary, **inputs, **past)

    def _tokens_in_pass(self, batch: list[Row]) -> float:
        first, last = batch[0], batch[-1]
        shared = 0
        if self.prefixes:
            # Rows of one length are in order, so the first and the last share no more than all do.
            shared = shared_length(first, last) if len(first.ids) == len(last.ids) else self.prefixes.opening_length
        copies = len(self.labels) if self.sums_log_probabilities else 1
        return copies * len(batch) * (len(last.ids) - shared + shared * CACHED_TOKEN_COST)

    @torch.no_grad()
    def _share_prefixes_if_sound(self, trials: list[Row]) -> None:
        """Caches go wrong on some sliding-window and hybrid models, so each model is checked on two texts."""
        if any(len(row.ids) > self.window for row in trials):
            return
        opening, trials = first_tokens(trials[0], shared_length(trials[0], trials[2])), trials[:2]
        plain = torch.cat([self.forward([row]) for row in trials])
        tolerance = (1e-4 if self.hardware.dtype == torch.float32 else 2e-2) * max(1.0, plain.abs().max().item())
        try:
            self.prefixes = PrefixCache(self.model, self.feeder, first_tokens(trials[0], shared_length(*trials)))
            problem = "" if torch.allclose(self.forward(trials), plain, rtol=0, atol=tolerance) else "scores differ"
            self.prefixes = PrefixCache(self.model, self.feeder, opening)
        except Exception as error:  # a model with another kind of cache can fail in any way
            problem = brief(error)
        if problem:
            self.prefixes = None
            warn(f"This model can't reuse a cached prompt ({problem}). Every row is computed in full, which is slower.")

    def _tensor(self, values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, device=self.hardware.device)


def _continued(row: Row, ids: Sequence[int]) -> Row:
    return Row((*row.ids, *ids), row.attention + (1,) * len(ids), row.types + (0,) * len(ids))
