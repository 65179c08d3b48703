"""From what the command line or a Python call names to plans: of tasks, or of the user's own model and file."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from cfbench.config.profile import load_profile
from cfbench.config.settings import IN_PLACE_OF_A_TASK, Settings, split_names
from cfbench.config.task import Task, TaskIndex
from cfbench.core.console import note
from cfbench.core.errors import UserError
from cfbench.run.plan import Plan, evaluation_plan

MOST_IN_A_BUDGET = 1000  # examples, unless a limit is given
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def tasks_of(
    names: Sequence[str], settings: Settings, texts: int = 0, may_predict: bool = True
) -> tuple[list[Task], Settings]:
    """The named tasks, or else the user's own. Only where so many `texts` are given does that need no file."""
    if names := split_names(names):
        for field, option in IN_PLACE_OF_A_TASK.items():
            if (getattr(settings, field) or None) != (getattr(Settings, field) or None):
                raise UserError(f"{option} is for a run without --task. Give one of the two, or say it in a task file.")
        return TaskIndex(settings.include_paths).load(names), replace(settings, profile=settings.profile or "small")
    has_model = settings.model or settings.adapter
    if not (settings.data or (texts and has_model)):
        own = "--model" if texts else "--data and --model"
        raise UserError(f"No task was named. Give --task ('cfbench ls tasks' lists them), or your own {own}.")
    if not (has_model or settings.profile):
        raise UserError("--data needs the model that is to be explained. Give it with --model.")
    from cfbench.run.infer_task import infer_task

    task, settings = infer_task(replace(settings, profile=settings.profile or "quick"), texts or 1, may_predict)
    return [task], settings


def one_task(name: str | None, settings: Settings, texts: int = 0) -> tuple[Task, Settings]:
    tasks, settings = tasks_of([name or ""], settings, texts)
    if len(tasks) != 1:
        raise UserError(f"'{name}' is a group. Name one of its tasks: {', '.join(task.task for task in tasks)}.")
    return tasks[0], settings


def evaluation_plans(
    names: Sequence[str], settings: Settings, seeds: Sequence[int] = (), has_budget: bool = False, dry_run: bool = False
) -> list[Plan]:
    """One for each task, profile and seed."""
    answers = has_budget or bool(settings.data)
    if answers and not (settings.methods or settings.attributions):
        settings = replace(settings, methods=["all"])
    tasks, settings = tasks_of(names, settings, may_predict=not dry_run)
    profiles = [settings.profile] if Path(settings.profile).is_file() else split_names([settings.profile])
    plans = []
    for task, profile, seed in product(tasks, dict.fromkeys(profiles), seeds or [settings.seed]):
        own = replace(settings, profile=profile, seed=seed)
        plans.append(evaluation_plan(task, _for_a_budget(task, own) if has_budget else own, answers))
    return plans


def _for_a_budget(task: Task, settings: Settings) -> Settings:
    """The time goes into examples, under the one strategy that the answer rests on."""
    if not settings.strategies:
        profile = load_profile(settings.profile, task, settings.include_paths)
        untrained = [
            name for name in profile.strategies if name in profile.editors and not profile.editors[name].training
        ]
        settings = replace(settings, strategies=[*untrained, *profile.strategies][:1])
        note(f"Under a budget only {settings.strategies[0]} runs. --strategy adds others.")
    return replace(settings, limit=settings.limit or MOST_IN_A_BUDGET)


def seconds_of(budget: str) -> float:
    text = budget.lower().replace(" ", "")
    parts = re.findall(r"(\d+(?:\.\d+)?)(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)", text)
    if "".join(map("".join, parts)) != text or not (seconds := sum(float(n) * _SECONDS[unit[0]] for n, unit in parts)):
        raise UserError(f"Can't read the budget '{budget}'. Give a time with its unit, such as 90s, 20m or 1h30m.")
    return seconds
