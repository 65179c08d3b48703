"""Finding a table's text and label columns, where they are clear."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import regex

from cfbench.config.task import Table
from cfbench.console import note
from cfbench.data.headers import LABEL_NAMES, TEXT_NAMES, folded, listed, words_of
from cfbench.data.labels import by_name, spelling
from cfbench.data.tables import OPENING_ROWS, open_table
from cfbench.errors import UserError

NO_COLUMN = "none"
PAIRS = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("question1", "question2"),
    ("question", "sentence"),
)
PROSE_WORDS = 2.5  # in an average cell
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{1,3}|(?<!\S)\S*\p{L}\S*")
Preview = dict[str, list[Any]]  # each column's first cells


class Columns(NamedTuple):
    texts: list[str]
    label: str | None
    table: Table


def find_columns(
    path: Path, table: Table, texts: Sequence[str], label: str | None, labels: Sequence[str], hints: Sequence[str] = ()
) -> Columns:
    """`texts` and `label` are what the user has named, and `labels` the model's. `hints` may be the texts' columns."""
    named = [name for name in (*texts, label) if name and name != NO_COLUMN and not name.isdecimal()]
    preview = _preview(path, named, table)
    if table.header and not named and _lacks_a_header(preview):
        note(f"{path.name} seems to have no header, so its columns are called 1, 2, … and its first row is data.")
        preview = _preview(path, (), table := table.model_copy(update={"header": False}))
    if not texts and hints and all(folded(hint) in map(folded, preview) for hint in hints):
        texts = hints
    found = [_named(path, preview, name, "--text-column") for name in texts] or _text_columns(path, preview)
    if len(set(found)) < len(found) or len(found) > 2:
        raise UserError("Give --text-column once, or twice with the two columns of a pair.")
    others = {name: cells for name, cells in preview.items() if name not in found}
    if label is None:
        return Columns(found, _label_column(path, others, labels), table)
    return Columns(found, None if label == NO_COLUMN else _named(path, preview, label, "--label-column"), table)


def _preview(path: Path, needed: Sequence[str], table: Table) -> Preview:
    opened = open_table(path, needed, table)
    if not set(map(folded, needed)) <= set(map(folded, opened.names)):  # the message lists the real header
        opened = open_table(path, (), table)
    wanted = {name: i for i, name in enumerate(opened.names) if name}
    if not (rows := [row for _, row in islice(opened.rows(wanted), OPENING_ROWS)]) and not _is_prose(list(wanted)):
        raise UserError(f"{path} has a header and no rows. Give the file that has the texts.")
    return {name: [row[name] for row in rows if row[name] not in (None, "")] for name in wanted}


def _named(path: Path, preview: Preview, name: str, option: str) -> str:
    """By its name in any case, or else by its number from 1."""
    names = list(preview)
    if alike := [one for one in names if one == name] or [one for one in names if folded(one) == folded(name)]:
        return alike[0]
    if name.isdecimal() and 0 < int(name) <= len(names):
        return names[int(name) - 1]
    raise UserError(f"{path} has no column '{name}'. Give {option} one of: {listed(names)}.")


def _lacks_a_header(preview: Preview) -> bool:
    """Its first row has a sentence in it, and nothing else that the rows below don't have too."""
    if not any(_is_prose([name]) and not name.endswith("?") for name in preview):
        return False
    if set(map(folded, preview)) & (TEXT_NAMES | LABEL_NAMES):
        return False
    if len(preview) == 1:
        return not words_of(name := next(iter(preview))) & TEXT_NAMES or len(name.split()) > 3
    return any(name.lstrip("-").isdecimal() or spelling(name) in map(spelling, own) for name, own in preview.items())


def _is_prose(cells: Sequence[Any]) -> bool:
    words = sum(len(_WORD.findall(cell[:200])) for cell in cells if isinstance(cell, str))
    return bool(cells) and words >= PROSE_WORDS * len(cells) and 4 * len(set(map(str, cells))) >= len(cells)


def _text_columns(path: Path, preview: Preview) -> list[str]:
    bare = {regex.sub(r"[\W_]", "", folded(name)): name for name in preview}
    if pair := next((pair for pair in PAIRS if set(pair) <= bare.keys()), None):
        return [bare[name] for name in pair]
    prose = [name for name, cells in preview.items() if _is_prose(cells)]
    is_called = [name for name in preview if words_of(name) & TEXT_NAMES and "id" not in words_of(name)]
    for found in (
        [name for name in preview if folded(name) == "text"],
        prose,
        [name for name in prose if name in is_called],
        [name for name in prose if "text" in words_of(name)],
        [] if prose else is_called,
        list(preview),
    ):
        if len(found) == 1:
            return found
    raise UserError(
        f"Can't tell which column of {path} has the texts. Name it with --text-column, or a pair's with two. "
        f"The columns are {listed(list(preview))}."
    )


def _label_column(path: Path, others: Preview, labels: Sequence[str]) -> str | None:
    values = {name: set(map(spelling, cells)) for name, cells in others.items() if cells}
    is_called = [name for name in values if words_of(name) & LABEL_NAMES and not words_of(name) & _NOT_GOLD]
    is_alike = [name for name, own in values.items() if labels and None not in by_name(list(own), labels)]
    is_alike = [name for name in is_alike if not words_of(name) & _NOT_GOLD]
    for found in (
        [name for name in values if folded(name) == "label"],
        is_called,
        [name for name in is_alike if name in is_called or not is_called],
        [name for name, own in values.items() if len(values) == 1 and 1 < len(own) == len(labels) < len(others[name])],
    ):
        if len(found) == 1:
            return found[0]
    if len(several := is_called or is_alike) > 1:
        raise UserError(
            f"Can't tell which column of {path} has the labels: {listed(several)}. "
            f"Name it with --label-column, or give --label-column {NO_COLUMN}."
        )
    if values:
        note(f"No column is clearly the label. To use one, give --label-column one of: {listed(list(values))}.")
    return None


_NOT_GOLD = {"predicted", "prediction", "pred", "score", "confidence", "probability"}
