"""cfbench detect"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cfbench.attribution.registry import find_methods
from cfbench.cli import options
from cfbench.config.choices import split_names
from cfbench.config.task import Task
from cfbench.console import note, stdout
from cfbench.detection.forest import SIZES
from cfbench.errors import UserError
from cfbench.plan import Plan, Settings, make_plan
from cfbench.reports.cells import print_table
from cfbench.reports.detection import LEGEND, detection_table
from cfbench.results.detection import Protocol

THESIS_METHODS = ("lime", "ime", "lime-lm", "ime-ilm", "ime-elm")


@click.command()
@options.tasks
@click.option(
    "--method",
    "methods",
    multiple=True,
    help="Methods that perturb, by commas, or all. [default: the thesis's five, unless --strategy is given]",
)
@click.option("--generator", "generators", multiple=True, help="A row for each of these generators, by commas, or all.")
@click.option("--strategy", "strategies", multiple=True, help="Strategies to add as rows, by commas, or all.")
@click.option("--limit", type=click.IntRange(min=20), default=2000, show_default=True, help="Texts of each task.")
@click.option("--repeats", type=click.IntRange(1, 1000), default=5, show_default=True, help="Splits and forests.")
@click.option("--trees", type=click.Choice(SIZES), default=SIZES[-1], show_default=True, help="The largest forest.")
@options.output
@options.profile("quick")
@options.predictor
@click.option("--seed", default=0, show_default=True, help="Picks the texts, their perturbations and the splits.")
@options.machine
def detect(
    tasks: tuple[str, ...], generators: tuple[str, ...], repeats: int, trees: int, output: Path, **chosen: Any
) -> None:
    """Measure how easily perturbed texts are told from real ones."""
    settings = Settings(**chosen)
    plans = [_plan(task, settings, split_names(generators)) for task in options.named_tasks(tasks, settings)]
    options.check_output(output)

    from cfbench.detection.experiment import detect_plans

    results = []
    for result, path in detect_plans(plans, Protocol(repeats=repeats, most_trees=trees), output):
        results.append(result)
        note(f"Results are in {path}")
    if results:
        print_table(detection_table(results))
        stdout.print(LEGEND, style="dim")


def _plan(task: Task, settings: Settings, generators: list[str]) -> Plan:
    able = [name for name, method in find_methods(settings.include_paths).items() if method.perturbs]
    names = able if split_names(settings.methods) == ["all"] else settings.methods or THESIS_METHODS
    plan = make_plan(task, replace(settings, methods=names), default_strategies=False)
    for chosen in plan.methods:
        if not chosen.method.perturbs:
            raise UserError(f"{chosen.label} has no perturbations to detect. Choose from: {', '.join(sorted(able))}.")
        if others := sorted(chosen.given - {"generator"}):
            raise UserError(f"Detection draws one greedy, unique fill. Leave out {chosen.method.name}'s '{others[0]}'.")
    if settings.strategies and not (settings.methods or generators):
        return replace(plan, methods=[])
    labels = []
    for chosen in plan.methods:
        own = list(plan.profile.generators) if generators == ["all"] else generators or [chosen.generator or ""]
        is_open = chosen.generator and not chosen.given
        labels += [f"{chosen.label}:generator={name}" for name in own] if is_open else [chosen.label]
    return make_plan(task, replace(settings, methods=labels), default_strategies=False)
