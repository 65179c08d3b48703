"""What the rows and the model's predictions say about the labels: their matching, and cues for the editor."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cfbench.attribution.contrast import log_probabilities
from cfbench.config.settings import Settings
from cfbench.config.task import Task, TaskIndex
from cfbench.core.console import note, warn
from cfbench.core.errors import UserError
from cfbench.core.text import Example, editable
from cfbench.data.examples import load_split
from cfbench.data.labels import by_name
from cfbench.models.tokens import segment_starts
from cfbench.run.infer_labels import Matches, says_nothing
from cfbench.run.plan import make_plan

SENTIMENTS = {
    "negative": "awful , terrible . i hated it :",
    "neutral": "okay , average . neither good nor bad :",
    "positive": "wonderful , excellent . i loved it :",
}
CUE_WORDS = 8
CHARACTERS_READ = 2000  # of a text
MATCHED_ROWS = 80
CUE_ROWS, PREDICTED_CUE_ROWS = 4000, 300
FEWEST_A_LABEL = 3


def cues_from_names(labels: Sequence[str], is_pair: bool) -> dict[str, str]:
    """For those labels whose names say something."""
    known = _relations() if is_pair else SENTIMENTS
    cues = {}
    for label, position in zip(labels, by_name(labels, list(known)), strict=True):
        words = " ".join(re.findall(r"[^\W_]+", label)).lower()
        if position is not None:
            cues[label] = list(known.values())[position]
        elif words and not says_nothing(label):
            cues[label] = f"{words} :" if is_pair else f"{words} . this is about {words} :"
    return cues


def _relations() -> dict[str, str]:
    """A yes about a pair mostly says that its texts agree."""
    cues = TaskIndex().load(["snli"])[0].cues
    agreeing, differing = ("yes", "true", "duplicate", "equivalent"), ("no", "false", "not")
    return cues | dict.fromkeys(agreeing, cues["entailment"]) | dict.fromkeys(differing, cues["contradiction"])


def cue_from_texts(own: Sequence[str], others: Sequence[str]) -> str:
    """The words that most surely occur in more of a label's texts than of the others."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    ours, theirs = (Counter(word for text in texts for word in words_in(text)) for texts in (own, others))
    words = sorted(ours.keys() - ENGLISH_STOP_WORDS or ours)
    inside, outside = (np.array([counts[word] for word in words]) + 0.5 for counts in (ours, theirs))
    log_odds = np.log(inside / (len(own) + 1 - inside)) - np.log(outside / (len(others) + 1 - outside))
    sureness = log_odds / np.sqrt(1 / inside + 1 / outside)
    return " , ".join(words[i] for i in np.argsort(-sureness, kind="stable")[:CUE_WORDS]) + " :"


def words_in(text: str) -> set[str]:
    starts = segment_starts(text := text[:CHARACTERS_READ].lower(), "word")
    words = (text[start:end] for start, end in zip(starts, starts[1:], strict=False))
    return {word for word in words if word.isalpha() and (len(word) > 2 or not word.isascii())}


def matches_by_agreement(task: Task, settings: Settings, values: Sequence[str], may_predict: bool) -> Matches:
    """The output that goes with each value, whose number is its label in `task`. Empty where that is unclear."""
    if not may_predict:
        note(
            f"A real run tries to match the values of {task.doc_to_target!r} to the outputs by the model's predictions."
        )
        return {}
    if not 0 < len(values) <= len(task.labels):
        note(f"The values of {task.doc_to_target!r} don't seem to be this model's labels, so they are not used.")
        return {}
    from cfbench.run.quality import best_matching

    labelled = task.model_copy(
        update={"table": task.table and task.table.model_copy(update={"labels_optional": False})}
    )
    examples = load_split(labelled, task.test_split, seed="matching", most=max(MATCHED_ROWS, 5 * len(values))).examples
    pairs = [(one.label or 0, int(np.argmax(scores))) for one, scores in _scored(task, settings, examples)]
    if not (pairs and (found := best_matching(pairs, len(task.labels)))):
        warn(
            f"Can't tell which of {', '.join(task.labels[:20])} the values of {task.doc_to_target!r} "
            f"({', '.join(values[:20])}) stand for, so they are not used. If they are the labels, give --label-map, or "
            "--labels with a name for each output in order."
        )
        return {}
    note(f"The file's labels are matched to the outputs by {len(pairs)} predictions, of which {found[1]:.0%} agree.")
    return dict(zip(values, found[0], strict=False))


def cues_from_rows(task: Task, settings: Settings) -> dict[str, str]:
    """From the rows that are kept apart: by their labels, or without those by what the predictor makes of them."""
    try:
        examples = load_split(task, "train", seed="cues", most=CUE_ROWS).examples
    except UserError as error:
        if "no usable rows" not in str(error):
            raise
        raise UserError(
            "There are too few rows to make cues from. Give --labels that say something, or --cue."
        ) from error
    groups = [[one for one in examples if one.label == label] for label in range(len(task.labels))]
    if min(map(len, groups)) < FEWEST_A_LABEL and (scored := _scored(task, settings, examples[:PREDICTED_CUE_ROWS])):
        note(f"The cues come from {len(scored)} rows that are kept apart, grouped by the model's predictions.")
        scores = log_probabilities(np.array([own for _, own in scored]))
        counts = np.bincount(scores.argmax(1), minlength=len(groups)).clip(
            min=min(FEWEST_A_LABEL, 1 + len(scored) // 4)
        )
        groups = [
            [scored[i][0] for i in np.argsort(-column)[:count]] for column, count in zip(scores.T, counts, strict=True)
        ]
    # Of a pair, the second text is the one that a cue stands before.
    texts = [[list(editable(one.fields).values())[-1] for one in group] for group in groups]
    return {
        label: cue_from_texts(own, [text for other in texts if other is not own for text in other])
        for label, own in zip(task.labels, texts, strict=True)
    }


def _scored(task: Task, settings: Settings, examples: list[Example]) -> list[tuple[Example, Sequence[float]]]:
    """Those that the predictor takes, with their label scores. All processes of a run get the same answer."""
    from cfbench.core.processes import join_process_group
    from cfbench.run.starting import check_models, started

    plan = make_plan(
        task, replace(settings, methods=(), attributions=(), strategies=(), ood=False), with_defaults=False
    )
    found = []
    with started([plan]) as runs:
        for run in runs:
            check_models(plan)
            found = [
                (one.example, one.scores)
                for one in run.executor.predictions(examples)
                if one and not isinstance(one, str)
            ]
    return join_process_group().share(found)
