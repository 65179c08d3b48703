"""cfbench detect"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cfbench.attribution.registry import find_methods
from cfbench.cli import options
from cfbench.cli.options import read_settings
from cfbench.config.profile import load_profile
from cfbench.config.settings import Settings, parse_names, split_names
from cfbench.config.task import Task
from cfbench.core.console import note, stdout
from cfbench.core.errors import UserError, unknown
from cfbench.reports.cells import print_table
from cfbench.reports.tables import DETECTION_LEGEND, detection_table
from cfbench.results.detection import SIZES, Protocol
from cfbench.run.plan import Plan, make_plan
from cfbench.run.planning import tasks_of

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
    if not split_names(tasks):
        raise UserError("No task was named. Give --task; 'cfbench ls tasks' lists them.")
    named, settings = tasks_of(tasks, read_settings(chosen))
    plans = [_plan(task, settings, split_names(generators)) for task in named]
    options.check_output(output)

    from cfbench.run.detection import detect_plans

    results = []
    for result, path in detect_plans(plans, Protocol(repeats=repeats, most_trees=trees), output):
        results.append(result)
        note(f"Results are in {path}")
    if results:
        print_table(detection_table(results))
        stdout.print(DETECTION_LEGEND, style="dim")


def _plan(task: Task, settings: Settings, generators: list[str]) -> Plan:
    known = find_methods(settings.include_paths)
    able = sorted(name for name, method in known.items() if method.perturbs)
    defaults = () if settings.strategies and not generators else THESIS_METHODS
    choices = parse_names(able if split_names(settings.methods) == ["all"] else settings.methods or defaults)
    for choice in choices:
        if choice.name not in known:
            raise unknown("method", choice.name, able)
        if choice.name not in able:
            raise UserError(f"{choice.name} has no perturbations to detect. Choose from: {', '.join(able)}.")
        if others := sorted(choice.options.keys() - {"generator"}):
            raise UserError(f"Detection draws one greedy, unique fill. Leave out {choice.name}'s '{others[0]}'.")
    open_to = [choice for choice in choices if known[choice.name].uses == "generator" and not choice.options]
    if generators and not open_to:
        raise UserError("None of these methods takes --generator. Leave it out, or add lime-lm, ime-ilm or ime-elm.")
    profile = load_profile(settings.profile, task, settings.include_paths)
    labels = []
    for choice in choices:
        if choice in open_to:
            default = known[choice.name].options(profile.method_options.get(choice.name, {}))["generator"]
            names = list(profile.generators) if generators == ["all"] else generators
            labels += [f"{choice.name}:generator={name}" for name in names or [default]]
        else:
            labels.append(choice.label)
    return make_plan(task, replace(settings, methods=labels), with_defaults=False)
