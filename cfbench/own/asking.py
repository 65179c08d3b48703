"""What only the rows and the model's predictions can say about the labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cfbench.attribution.contrast import log_probabilities
from cfbench.config.task import Task
from cfbench.console import note, warn
from cfbench.data.examples import load_split
from cfbench.errors import UserError
from cfbench.own.cues import cue_from_texts
from cfbench.own.labels import Matches
from cfbench.plan import make_plan
from cfbench.settings import Settings
from cfbench.text import Example, editable

MATCHED_ROWS = 80
CUE_ROWS, PREDICTED_CUE_ROWS = 4000, 300
FEWEST_A_LABEL = 3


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
    from cfbench.predictors.quality import best_matching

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
    from cfbench.execution.starting import check_models, started
    from cfbench.execution.team import join_team

    plan = make_plan(
        task, replace(settings, methods=(), attributions=(), strategies=(), ood=False), with_defaults=False
    )
    found = []
    with started([plan]) as runs:
        for run in runs:
            check_models(plan)
            found = [
                (one.example, one.scores)
                for one in run.supply.predictions(examples)
                if one and not isinstance(one, str)
            ]
    return join_team().share(found)
