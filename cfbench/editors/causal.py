"""The `causal` editor: a causal language model reads the masked text and a label, and writes the text out again."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from cfbench.config.profile import EditorSpec
from cfbench.editors.base import Draft, Editor, Segment
from cfbench.editors.decoding import ConstrainedDecoder, DecodingCoroutine, next_log_q, next_tokens
from cfbench.editors.formats import CausalFormat
from cfbench.editors.guidance import guided_scores, to_host
from cfbench.editors.slots import Slot, fill_slots, join_adjacent
from cfbench.models.batching import in_passes, on_device
from cfbench.models.hardware import Hardware
from cfbench.models.readers import Readers


class CausalEditor(Editor):
    """Edits with constrained decoding: the text outside the slots is copied, and the model only fills the slots."""

    form: CausalFormat

    def __init__(self, model: Any, form: CausalFormat, spec: EditorSpec, hardware: Hardware) -> None:
        super().__init__(model, form, spec, hardware)
        self.readers = Readers(model, form.tokenizer, form.capacity)
        self._batch_limit = hardware.batch_limit("decoding" if self.readers.shares_prefixes else "forward")

    def rewrite(self, drafts: list[Draft]) -> list[str]:
        # The key-value cache holds the masked text once, and the output once for each view and beam.
        lengths = [
            draft.context.length + len(draft.tokens) * (1 + len(draft.labels) * self.rows_per_view) for draft in drafts
        ]
        return [
            text
            for texts in in_passes(self.rewrite_batch, drafts, lengths, self._batch_limit, pads=False)
            for text in texts
        ]

    @property
    def rows_per_view(self) -> int:
        """Return how many continuations of each view are kept in memory at once."""
        return 1

    def prompts(self, draft: Draft, segments: list[Segment]) -> list[list[int]]:
        """Return the prompt that the editor reads before it writes, for each of the draft's labels."""
        masked = [self.form.mask if segment.slot else id_ for segment in segments for id_ in segment.ids]
        return [self.form.prompt(masked, label, draft.context) for label in draft.labels]

    def rewrite_batch(self, drafts: list[Draft]) -> list[str]:
        """Return the new texts of drafts that fit in memory together."""
        fills: list[dict[Slot, str]] = [{} for _ in drafts]
        self._run([self._write(draft, by_slot) for draft, by_slot in zip(drafts, fills, strict=True)])
        return [
            fill_slots(draft.text, list(by_slot), list(by_slot.values()))
            for draft, by_slot in zip(drafts, fills, strict=True)
        ]

    def _run(self, coroutines: Sequence[DecodingCoroutine[None]]) -> None:
        """Run the texts' decoding coroutines in step, answering each round of their queries with one pass.

        The unchanged text before a slot needs no pass of its own: it is read in the pass for that slot's first query.
        """
        reader = self.readers.fastest(self.form.longest_row)
        answered: dict[DecodingCoroutine[None], Any] = dict.fromkeys(coroutines)
        while True:
            pending = {}
            for coroutine, replies in answered.items():
                with suppress(StopIteration):
                    pending[coroutine] = coroutine.send(replies)
            if not pending:
                return
            queries = [query for batch in pending.values() for query in batch]
            answers = iter(next_tokens(reader, queries, self.spec.guidance, self.spec.beams))
            answered = {coroutine: [next(answers) for _ in batch] for coroutine, batch in pending.items()}

    def _write(self, draft: Draft, fills: dict[Slot, str]) -> DecodingCoroutine[None]:
        """Decode one draft from left to right, and store each slot's new text in `fills`."""
        segments = self.split_at_slots(draft.tokens, join_adjacent(draft.text, draft.slots))
        prompts = self.prompts(draft, segments)
        kept = [id_ for segment in segments if not segment.slot for id_ in segment.ids]
        decoder = ConstrainedDecoder(self.vocabulary, self.spec, prompts, kept)
        room = self.form.capacity - max(map(len, prompts))
        spare = room - sum(segment.length for segment in segments)
        for i, segment in enumerate(segments):
            if slot := segment.slot:
                ahead = [id_ for later in segments[i + 1 : i + 3] for id_ in later.ids] or [self.form.end]
                max_tokens = 1 if slot.is_narrow else segment.length + min(self.spec.extra_tokens, max(0, spare))
                if fill := (yield from decoder.fill(slot, segment, ahead, max_tokens)):
                    fills[slot] = self.vocabulary.spell(slot, fill)
                    spare -= len(fill) - segment.length
                    continue
            decoder.written += segment.ids


class Beam(NamedTuple):
    """One hypothesis of the beam search: its draft's index, its tokens so far and their total score."""

    draft: int
    ids: list[int]
    score: float

    @property
    def mean_score(self) -> float:
        return self.score / len(self.ids)


class FreeEditor(CausalEditor):
    """Edits with free decoding: a beam search writes the whole text, so words outside the slots may change too."""

    @property
    def rows_per_view(self) -> int:
        return self.spec.beams

    def rewrite_batch(self, drafts: list[Draft]) -> list[str]:
        layouts = [self.split_at_slots(draft.tokens, join_adjacent(draft.text, draft.slots)) for draft in drafts]
        prompts = [self.prompts(draft, segments) for draft, segments in zip(drafts, layouts, strict=True)]
        max_tokens = [self._max_tokens(segments, rows) for segments, rows in zip(layouts, prompts, strict=True)]
        reader = self.readers.fastest(self.form.longest_row)
        beams = [Beam(i, [], 0.0) for i in range(len(drafts))]
        finished: list[list[Beam]] = [[] for _ in drafts]
        while beams:
            log_q = next_log_q(reader, [prompt + beam.ids for beam in beams for prompt in prompts[beam.draft]])
            extensions, beams = self._extensions(beams, log_q.unflatten(0, (len(beams), -1))), []
            for draft_index, candidates in extensions.items():
                # Finished beams still count toward the beam width, so the search narrows until all have finished.
                for beam in candidates[: self.spec.beams - len(finished[draft_index])]:
                    is_done = beam.ids[-1] == self.form.end or len(beam.ids) >= max_tokens[draft_index]
                    (finished[draft_index] if is_done else beams).append(beam)
        best = [max(done, key=lambda beam: beam.mean_score).ids for done in finished]
        return [self.form.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in best]

    def _max_tokens(self, segments: list[Segment], prompts: list[list[int]]) -> int:
        """Return the most tokens that the editor may write for a draft, including the end-of-text token."""
        wanted = 1 + sum(len(segment.ids) + (self.spec.extra_tokens if segment.slot else 0) for segment in segments)
        return min(wanted, self.form.capacity - max(map(len, prompts)))

    def _extensions(self, beams: list[Beam], log_q: torch.Tensor) -> dict[int, list[Beam]]:
        """Extend each beam by its best next tokens. Return the new beams by draft, best first.

        `log_q` has shape (beams, views, vocabulary).
        """
        tokens = self.vocabulary.ordinary.copy()
        tokens[self.form.end] = bool(beams[0].ids)  # the text may not end before its first token
        allowed = on_device(torch.from_numpy(tokens), log_q.device)
        if self.spec.guidance:
            scores = guided_scores(log_q[:, 0], log_q[:, -1], allowed, self.spec.guidance).log_softmax(-1)
        else:
            scores = log_q[:, 0].masked_fill(~allowed, -math.inf)
        best = scores.topk(min(self.spec.beams, scores.shape[-1]))
        extensions: dict[int, list[Beam]] = {}
        for beam, top_tokens in zip(beams, to_host(torch.stack([best.indices.float(), best.values], -1)), strict=True):
            longer = [Beam(beam.draft, [*beam.ids, int(token)], beam.score + score) for token, score in top_tokens]
            extensions.setdefault(beam.draft, []).extend(
                candidate for candidate in longer if candidate.score > -math.inf
            )
        return {draft: sorted(extended, key=lambda beam: -beam.score) for draft, extended in extensions.items()}
