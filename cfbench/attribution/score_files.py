"""Scores that were computed elsewhere: reading their file, and laying its spans over the units."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, model_validator

from cfbench.config.files import validated
from cfbench.data.json_rows import read_json_lines
from cfbench.digests import DIGEST_LENGTH
from cfbench.errors import UserError
from cfbench.text import Fields, Unit

SAME_RUN = "Give 'cfbench export' the same options as this run."
OFFSETS = "'start' and 'end' count the characters of a text in the export's 'fields', from 0 and without the end."


class ScoredSpan(BaseModel):
    field: str | None = None
    start: NonNegativeInt
    end: NonNegativeInt
    text: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_a_pair(cls, value: Any) -> Any:
        if isinstance(value, list) and len(value) in (2, 3):
            return dict(zip(("field", "start", "end")[-len(value) :], value, strict=True))
        return value


class ScoredRow(BaseModel):
    """Other keys are passed over, so that an export with scores added is such a row, and so is a samples row."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
    id: str
    units: list[ScoredSpan]
    scores: list[float] | None
    error: str | None = None
    target: str | None = None
    foil: str | None = None
    fields: Fields | None = None


class Explained(NamedTuple):
    """What a row must fit."""

    id: str
    fields: Fields
    units: Sequence[Unit]
    target: str
    foil: str


@dataclass(frozen=True)
class ScoreFile:
    path: Path
    digest: str
    rows: dict[str, tuple[int, ScoredRow]]  # by id, with their lines

    def require(self, examples: Sequence[Explained]) -> None:
        if missing := [one for one in examples if one.id not in self.rows]:
            opening = next(iter(missing[0].fields.values()))[:40]
            raise UserError(
                f"{self.path} lacks {len(missing)} of this run's {len(examples)} examples, first the row with the id "
                f"{missing[0].id} ({opening!r}). {SAME_RUN}"
            )

    def unit_scores(self, example: Explained) -> tuple[list[float] | None, str | None]:
        """The scores, or the error that the row reports."""
        line, row = self.rows[example.id]
        try:
            _require_same_question(row, example)
            return (None, row.error) if row.scores is None else (spread(row, example.fields, example.units), None)
        except UserError as error:
            raise UserError(f"{self.path}, line {line} (id {row.id}): {error}") from error


def read_score_file(path: Path) -> ScoreFile:
    rows: dict[str, tuple[int, ScoredRow]] = {}
    for line, content in read_json_lines(path):
        place = f"{path}, line {line}" + (f" (id {content['id']})" if "id" in content else "")
        if isinstance(scores := content.get("scores"), list) and None in scores:  # as NaN and Infinity are read
            raise UserError(f"{place}: score {scores.index(None)} is not a finite number. {_IF_FAILED}")
        row = validated(ScoredRow, content, place)
        if row.scores is None and not row.error:
            raise UserError(f"{place}: the row has no scores. Give one for each of its 'units'. {_IF_FAILED}")
        if row.scores is not None and len(row.scores) != len(row.units):
            raise UserError(f"{place}: {len(row.scores)} scores for {len(row.units)} units. Give one for each.")
        if (first := rows.setdefault(row.id, (line, row)))[1] != row:
            raise UserError(f"{place}: line {first[0]} has this id too. Keep each method in a file of its own.")
        if row.fields and row.scores is not None:
            try:
                _placed(row, row.fields)
            except UserError as error:
                raise UserError(f"{place}: {error}") from error
    if not rows:
        raise UserError(f"{path} is empty. Start from the rows that 'cfbench export' writes, and add their scores.")
    with path.open("rb") as file:
        return ScoreFile(path, hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH], rows)


_IF_FAILED = 'Where the method failed, write "scores": null and an "error".'


def spread(row: ScoredRow, fields: Fields, units: Sequence[Unit]) -> list[float]:
    """A span inside a unit adds its score to it, and a unit inside a span gets that span's score whole.

    So finer tokens are summed, as cfbench's own are, and a word's tokens are selected together.
    """
    placed, scores = _placed(row, fields), []
    for unit in units:
        starts, ends, values = placed[unit.field]
        overlaps = (np.minimum(ends, unit.end) - np.maximum(starts, unit.start)).clip(min=0)
        if not overlaps.any() and any(map(str.isalnum, unit.text)):
            raise UserError(
                f"no span touches {unit.text!r} at {unit.start} to {unit.end} of '{unit.field}'. "
                f"Score every word, with 0 if need be. {OFFSETS}"
            )
        scores.append(float(values @ (overlaps / np.minimum(ends - starts, unit.end - unit.start))))
    if not np.isfinite(scores).all():
        raise UserError("its scores are too large to add up. Scale them down.")
    return scores


def _placed(row: ScoredRow, fields: Fields) -> dict[str, np.ndarray]:
    """For each field (3, spans): starts, ends and scores, without the spaces at a span's ends."""
    spans: dict[str, list[tuple[int, int, float]]] = {field: [] for field in fields}
    for number, (span, score) in enumerate(zip(row.units, row.scores or [], strict=True)):
        if span.start == span.end:  # a special token
            continue
        if (field := span.field or (next(iter(fields)) if len(fields) == 1 else None)) not in spans:
            raise UserError(f"unit {number} must name its 'field', one of: {', '.join(fields)}.")
        piece = fields[field][span.start : span.end]
        if len(piece) != span.end - span.start:
            raise UserError(
                f"unit {number} runs from {span.start} to {span.end}, in a text of {len(fields[field])} characters. "
                + OFFSETS
            )
        if span.text is not None and span.text.strip().casefold() != piece.strip().casefold():
            raise UserError(f"unit {number} says {span.text!r}, and its span holds {piece!r}. {OFFSETS}")
        if piece.strip():
            spans[field].append((span.end - len(piece.lstrip()), span.start + len(piece.rstrip()), score))
    return {field: np.array(own, dtype=float).reshape(-1, 3).T for field, own in spans.items()}


def _require_same_question(row: ScoredRow, example: Explained) -> None:
    if row.fields is not None and row.fields != example.fields:
        raise UserError("its 'fields' are not the example's texts. Leave them as they were exported.")
    for role, theirs, ours in (("target", row.target, example.target), ("foil", row.foil, example.foil)):
        if theirs not in (None, ours):
            raise UserError(f"it explains the {role} '{theirs}', and this predictor's is '{ours}'. {SAME_RUN}")
