"""What an attribution method is given."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike

from cfbench.attribution.contrast import log_probabilities
from cfbench.core.errors import unknown
from cfbench.core.limits import chunked
from cfbench.core.text import Fields, Unit
from cfbench.predictors.interface import Probe

if TYPE_CHECKING:
    import torch

    from cfbench.attribution.donors import Donors
    from cfbench.attribution.generator import Generator
    from cfbench.predictors.base import Predictor
    from cfbench.predictors.encoding import Encoded, Row

Scores = TypeVar("Scores", np.ndarray, "torch.Tensor")
Baseline = Literal["zero", "pad", "mask", "unk", "space"]
BASELINES = get_args(Baseline)
HELD_TOKENS = 32_768  # whose gradients are in memory at once
SCORED_TOKENS = 2**20  # in the rows that are in memory at once
REPLACED = "replaced by "  # in the usage, before a token strategy's name


@dataclass(frozen=True)
class Item:
    """One prediction to explain. It doesn't hold the gold label."""

    id: str
    encoded: Encoded
    predictor: Predictor
    target: int  # the label with the highest score, as a column of `scores`
    foil: int  # the second highest
    rng: np.random.Generator  # the same for this example and method in any run with this seed
    _shared: dict[str, Any] = field(default_factory=dict, repr=False)  # among the methods that run on this example
    _resource: Any = field(default=None, repr=False)  # what the method `uses`

    @property
    def generator(self) -> Generator:
        return self._used("generator")

    @property
    def donors(self) -> Donors:
        return self._used("donors")

    def _used(self, name: str) -> Any:
        if type(self._resource).__name__.lower() != name:
            raise AttributeError(f'item.{name} is only for a method that says @method(..., uses="{name}")')
        return self._resource

    @property
    def fields(self) -> Fields:
        return dict(self.encoded.fields)

    @property
    def units(self) -> list[Unit]:
        return list(self.encoded.units)

    @property
    def embeddings(self) -> torch.Tensor:
        """(tokens, width): the input embeddings of the units' tokens, in float32 on the CPU."""
        return self.predictor.embeddings(self.encoded).float().cpu()

    def baseline(self, name: str) -> torch.Tensor:
        """(width,), like a row of `embeddings`: `zero`, or the `pad`, `mask`, `unk` or `space` token's."""
        if name not in BASELINES:
            raise unknown("baseline", name, BASELINES)
        if name == "space" and len(ids := self.predictor.tokenizer.encode(" ", add_special_tokens=False)) == 1:
            return self.predictor.feeder.embed(ids)[0].float().cpu()
        role = "pad" if name in ("zero", "space") else name  # BERT's tokenizer has no token for a space
        return self.predictor.stand_in_embedding(role).float().cpu() * (name != "zero")

    def captum(self, algorithm: Any, baseline: str | None = None, **arguments: Any) -> np.ndarray:
        """(units,): the margin's attribution to `embeddings` by a class of `captum.attr`, given these arguments."""
        from cfbench.attribution.captum import captum_scores

        return captum_scores(self, algorithm, baseline, **arguments)

    def scores(self, keep: ArrayLike, strategy: str = "att-zero") -> np.ndarray:
        """(rows, labels): label scores for each row of `keep` (rows, units), with the units not kept replaced.

        `strategy` is `erase`, `unk`, `mask`, `att-zero` or `pad`. One keep-mask (units,) gives (labels,).
        """
        return score_all([self], [keep], strategy)[0]

    def forward(self, embeddings: torch.Tensor | None = None) -> torch.Tensor:
        """(labels,): label scores in the task's order, from one ordinary pass that your hooks on the model can watch.

        The result has a gradient. `embeddings` (tokens, width) replace the text's; (rows, tokens, width) give
        (rows, labels).
        """
        given = self.embeddings.requires_grad_() if embeddings is None else embeddings
        tokens = len(self.encoded.text_tokens)
        if given.ndim not in (2, 3) or given.shape[-2] != tokens:
            raise ValueError(f"forward needs a vector for each of {tokens} tokens, not the shape {tuple(given.shape)}")
        scores = self.predictor.scores_at(self.encoded, given if given.ndim == 3 else given.unsqueeze(0))
        return scores if given.ndim == 3 else scores[0]

    def hidden_states(self, layer: int) -> torch.Tensor:
        """(tokens, width), numbered as in transformers: 0 goes into the first block, and -1 comes out of the last."""
        return self.predictor.hidden_states(self.encoded, layer)

    def gradient(self, layer: int | None = None) -> torch.Tensor:
        """(tokens, width): the margin's gradient at `embeddings`, or at `hidden_states(layer)`."""
        if layer is None:
            return margin_gradients([self])[0]
        return self.predictor.hidden_states(self.encoded, layer, self.margin)

    def margin(self, scores: Scores) -> Scores:
        """(...) from label scores (..., labels): the target's minus the foil's."""
        if scores.shape[-1] != (labels := len(self.predictor.labels)):
            raise ValueError(f"margin needs a score for each of {labels} labels, as item.forward() gives them")
        return scores[..., self.target] - scores[..., self.foil]

    def to_units(self, token_scores: ArrayLike | torch.Tensor) -> np.ndarray:
        """(..., units) from (..., tokens): a unit with several tokens gets their sum."""
        values = np.asarray(token_scores).astype(np.float64)
        sizes = [len(positions) for positions in self.encoded.unit_tokens]
        if values.shape[-1:] != (sum(sizes),):
            raise ValueError(f"to_units needs a score for each of {sum(sizes)} tokens, not the shape {values.shape}")
        return np.add.reduceat(values, np.cumsum([0, *sizes[:-1]]), axis=-1)


def score_all(items: Sequence[Item], keeps: Sequence[ArrayLike], strategy: str = "att-zero") -> list[np.ndarray]:
    """`Item.scores` for several items, batched across them."""
    masks = [np.asarray(keep, dtype=bool) for keep in keeps]
    rows = [_variants(item, mask, strategy) for item, mask in zip(items, masks, strict=True)]
    parts = zip(_score_rows(items, rows), masks, strict=True)
    return [part.reshape(*mask.shape[:-1], len(items[0].predictor.labels)) for part, mask in parts]


def replaced_rows(items: Sequence[Item], masks: Sequence[np.ndarray], strategy: str) -> list[list[Row]]:
    """For each item, a row for each of its keep-masks (..., units)."""
    return [list(_variants(item, mask, strategy)) for item, mask in zip(items, masks, strict=True)]


def _variants(item: Item, mask: np.ndarray, strategy: str) -> Iterator[Row]:
    if mask.shape[-1:] != (units := len(item.units),):
        raise ValueError(f"keep needs a column for each of {units} units, not the shape {mask.shape}")
    item.predictor.usage[id(item.encoded)][REPLACED + strategy] += 1
    return (item.predictor.variant(item.encoded, keep.tolist(), strategy) for keep in mask.reshape(-1, units))


def target_probabilities(items: Sequence[Item], rows: Sequence[Sequence[Row]]) -> list[np.ndarray]:
    """For each item (rows,): its target's probability among the labels, batched across the items."""
    pairs = zip(items, _score_rows(items, rows), strict=True)
    return [np.exp(log_probabilities(scores)[:, item.target]) for item, scores in pairs]


def _score_rows(items: Sequence[Item], rows: Sequence[Iterable[Row]]) -> list[np.ndarray]:
    """The rows are made and scored in parts, so that memory doesn't grow with their number."""
    predictor, counts = items[0].predictor, [0] * len(items)
    numbered = ((number, row) for number, own in enumerate(rows) for row in own)
    scores = [predictor.scores([])]
    for part in chunked(numbered, lambda pair: len(pair[1].ids), SCORED_TOKENS):
        scores.append(predictor.scores([row for _, row in part], [items[number].encoded for number, _ in part]))
        for number, _ in part:
            counts[number] += 1
    return np.split(np.concatenate(scores), np.cumsum(counts)[:-1])


def margin_gradients(items: Sequence[Item]) -> list[torch.Tensor]:
    """`Item.gradient` for several items, batched across them."""
    found = items[0].predictor.gradients([Probe(item.encoded, item.margin) for item in items])
    return [gradients[0] for gradients in found]


def gradients_in_turn(predictor: Predictor, probes: Sequence[Probe]) -> Iterator[torch.Tensor]:
    """`Predictor.gradients` for more probes than memory could hold the answers of."""
    for part in chunked(probes, lambda probe: len(probe.encoded.row.ids), HELD_TOKENS):
        yield from predictor.gradients(part)


def shared_margin_gradients(items: Sequence[Item]) -> list[torch.Tensor]:
    """As `margin_gradients`, from one backward pass for all the methods that call this. Each is charged in full.

    Not for a method that patches the model, and the tensors must not be changed.
    """
    for item in items:
        if "gradient" in item._shared:
            tokens = len(item.encoded.row.ids)
            saved = {"forward": tokens, "backward": tokens, "microseconds saved": item._shared["microseconds"]}
            item.predictor.usage[id(item.encoded)].update(saved)
    if missing := [item for item in items if "gradient" not in item._shared]:
        started = time.monotonic()
        gradients = margin_gradients(missing)
        a_token = 1e6 * (time.monotonic() - started) / sum(len(item.encoded.row.ids) for item in missing)
        for item, gradient in zip(missing, gradients, strict=True):
            item._shared.update(gradient=gradient, microseconds=round(a_token * len(item.encoded.row.ids)))
    return [item._shared["gradient"] for item in items]
