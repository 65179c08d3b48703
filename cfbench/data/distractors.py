"""Adding distractor passages to a data set that has one passage in each row, as a retriever would."""

import unicodedata
from collections.abc import Callable, Iterator

import numpy as np

from cfbench.config.task import Distractors
from cfbench.core.digests import plain_digest
from cfbench.core.errors import UserError
from cfbench.data.text_files import DataRow

Rows = Iterator[tuple[str, str, DataRow]]
DECIMALS = 6  # of a similarity, so that rounding on another processor picks the same passages


def with_distractors(spec: Distractors, read: Callable[[], Rows], exclude: Callable[[str, str], None]) -> Rows:
    """Yield the rows whose passage has a usable length, with a list of passages in its place. Exclude the others.

    The lists depend on the split's passages alone, and not on the rows' order or on a seed.
    """

    def passage(row: DataRow) -> str:
        if not isinstance(text := row.get(spec.column) or "", str):
            raise UserError(f"'distractors' needs a text in the column '{spec.column}' of every row. Correct the task.")
        return " ".join(unicodedata.normalize("NFC", text).split())

    texts = sorted({text for _, _, row in read() if 0 < len((text := passage(row)).split()) <= spec.max_words})
    if len(texts) <= spec.count:
        raise UserError(
            f"'distractors' needs {spec.count + 1} different passages of up to {spec.max_words} words, and the split "
            f"has {len(texts)}. Lower its 'count', or raise its 'max_words'."
        )
    lists = {
        own: sorted((own, *others), key=lambda text: plain_digest((own, text)))
        for own, others in zip(texts, most_similar(texts, spec.count), strict=True)
    }
    for source, place, row in read():
        if own := lists.get(passage(row)):
            yield source, place, {**row, spec.column: own}
        else:
            exclude("", f"a passage of over {spec.max_words} words" if passage(row) else "no passage")


def most_similar(texts: list[str], count: int) -> Iterator[list[str]]:
    """Yield for each text the `count` others that are nearest to it by the cosine of their TF-IDF vectors."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import pairwise_distances_chunked

    def nearest(distances: np.ndarray, start: int) -> np.ndarray:
        np.fill_diagonal(distances[:, start:], np.inf)
        return distances.round(DECIMALS).argsort(kind="stable")[:, :count]

    try:
        vectors = TfidfVectorizer(sublinear_tf=True).fit_transform(texts)
    except ValueError as error:
        raise UserError("'distractors' finds no word of two or more letters in its column. Name another.") from error
    for chunk in pairwise_distances_chunked(vectors, reduce_func=nearest, metric="cosine", working_memory=64):
        yield from ([texts[i] for i in row] for row in chunk)
