"""Saying, before any long work, what a run will do."""

from collections.abc import Callable, Sequence
from pathlib import Path

from cfbench.console import duration, note, printable, size, stdout
from cfbench.estimates.survey import Survey, survey
from cfbench.execution.starting import check_models
from cfbench.models.files import cached_file, model_config
from cfbench.pipeline import Run
from cfbench.text import Example

LONG_RUN_SECONDS, BUDGET_HINT_SECONDS = 60, 1800
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def announce(run: Run, examples: Sequence[Example], dry_run: bool = False, after: Sequence[Run] = ()) -> list[str]:
    """Check the models and print the estimate. Returns the strategies that have work left.

    A model that is trained by one of the runs that it comes `after` is counted there.
    """
    missing = survey(run, examples)
    earlier = {course.folder for other in after for course in other.roster.courses.values()}
    missing.trained_earlier = {label for label, course in missing.courses.items() if course.folder in earlier}
    say: Callable[[str], None] = (lambda line: stdout.print(printable(line), soft_wrap=True)) if dry_run else note
    if missing.is_done:
        say(f"Nothing is left to compute for {run.plan.task.task}: the cache has it all.")
    else:
        check_models(run.plan)
        for line in _estimate(run, missing, dry_run):
            say(line)
    return [label for label in run.plan.strategies if label in missing.strategies]


def _estimate(run: Run, missing: Survey, in_full: bool) -> list[str]:
    from cfbench.estimates.timing import Timing

    timing = Timing(run, missing)
    lines = list(timing.lines())
    total = sum(line.seconds or 0 for line in lines)
    models = {run.plan.writers[label].model: speed for label, speed in timing.writers.items()}
    if missing.sample and timing.ruler.source.family != "function":
        models[timing.ruler.source.model] = timing.predictor
    downloads = [
        f"{name} ({size(speed.parameters * _stored_bytes(name))})" for name, speed in models.items() if _is_absent(name)
    ]

    where = (
        f"{run.team.size} processes on {run.hardware.device.type}" if run.team.size > 1 else str(run.hardware.device)
    )
    said = [f"Estimate for {run.plan.task.task}: about {duration(total)} ({where})."]
    if cut := sum(one.is_cut for one in timing.sizes.values()):
        said.insert(0, f"Truncation: {cut} of {len(timing.sizes)} texts are cut to {timing.ruler.window} tokens.")
    if in_full or total >= LONG_RUN_SECONDS:
        stages, amounts = max(len(line.stage) for line in lines), max(len(line.amount) for line in lines)
        for stage, amount, seconds in lines:
            said.append(
                f"  {stage:<{stages}}  {amount:>{amounts}}  {'unknown' if seconds is None else duration(seconds)}"
            )
    if any(line.seconds is None for line in lines):
        said.append("It leaves out methods that don't declare their 'passes'.")
    if total >= BUDGET_HINT_SECONDS and run.plan.settings.data:
        said.append("To fit it into less, give a time, as in --budget 20m.")
    if downloads or in_full:
        said.append(f"Downloads, which add to that: {', '.join(downloads)}." if downloads else "Nothing to download.")
    return said


def _is_absent(name: str) -> bool:
    return not Path(name).is_dir() and not any(isinstance(cached_file(name, file), str) for file in _WEIGHTS)


def _stored_bytes(name: str) -> int:
    config = model_config(name)
    return 2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4
