"""Early stopping, as in the thesis: by accuracy for a predictor, and by loss for any other model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from cfbench.config.profile import EarlyStopping, PredictorSpec
from cfbench.errors import UserError
from cfbench.models.batching import in_passes
from cfbench.models.hardware import Hardware
from cfbench.text import Example
from cfbench.training.lessons import Lesson, answers
from cfbench.training.recipes import Course


def hold_out(course: Course) -> tuple[list[Example], list[Example]]:
    """The examples to learn from, and those to validate on."""
    if not (rule := course.training.early_stopping):
        return course.examples, []
    if not (count := min(rule.texts, len(course.examples) // 10)):
        raise UserError("Early stopping needs at least 10 training texts. Add more, or leave out 'early_stopping'.")
    return course.examples[count:], course.examples[:count]


@torch.no_grad()
def validate(model: Any, course: Course, lessons: Sequence[Lesson], hardware: Hardware) -> float:
    """Higher is better: the accuracy, or minus the mean loss."""

    def scores(part: list[Lesson]) -> torch.Tensor:
        with torch.autocast(hardware.device.type, torch.bfloat16, enabled=hardware.dtype == torch.bfloat16):
            logits, targets = answers(model, part, hardware.device)
        if isinstance(course.spec, PredictorSpec):
            return (logits.argmax(-1) == targets).float()
        return -F.cross_entropy(logits, targets, reduction="none")

    model.eval()
    in_order = sorted(lessons, key=lambda lesson: len(lesson.ids))
    found = in_passes(scores, in_order, [len(one.ids) for one in in_order], hardware.budget("forward"), pads=True)
    model.train()
    return torch.cat(found).mean().item()


def since_best(validations: Sequence[float]) -> int:
    """How many have followed the best. An equal one is no improvement."""
    return len(validations) - 1 - int(np.argmax(validations)) if validations else 0


def has_stalled(rule: EarlyStopping | None, validations: Sequence[float]) -> bool:
    return rule is not None and since_best(validations) >= rule.patience
