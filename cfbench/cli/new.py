"""cfbench new"""

import shlex
from importlib import resources
from pathlib import Path
from string import Template

import click

from cfbench.attribution.registry import find_methods, is_name
from cfbench.cli import options
from cfbench.config.files import builtin_folder
from cfbench.config.task import TaskIndex
from cfbench.core.console import note
from cfbench.core.errors import UserError
from cfbench.core.files import ensure_writable, write_atomically
from cfbench.data.text_files import read_json_lines
from cfbench.reports.files import csv_table


@click.group()
def new() -> None:
    """Write a working file to start from."""


@new.command()
@click.argument("name")
@click.option("--output", type=options.OUTPUT, default="methods", show_default=True, help="The folder for the file.")
def method(name: str, output: Path) -> None:
    """Write a method called NAME."""
    if not is_name(name):
        raise UserError(f"'{name}' can't name a method. Use letters, digits and hyphens, as in my-method.")
    if name in find_methods():
        raise UserError(f"There is a method '{name}' already. Choose another name.")
    path = _write(output / f"{name.replace('-', '_').replace('.', '_')}.py", "method.py.txt", name=name)
    note(f"Wrote {path}. Edit it, and then:")
    note(f"  cfbench validate {shlex.quote(str(path))}")
    note(
        f"  cfbench evaluate --task sst2 --profile quick --limit 50 --include-path {shlex.quote(str(output))} "
        f"--method {name},gradnorm2,random"
    )


@new.command()
@click.argument("name")
@click.option("--output", type=options.OUTPUT, default="tasks", show_default=True, help="The folder for the files.")
def task(name: str, output: Path) -> None:
    """Write a task called NAME, with a few rows to replace."""
    if not is_name(name):
        raise UserError(f"'{name}' can't name a task. Use letters, digits and hyphens, as in my-task.")
    if name in TaskIndex().files:
        raise UserError(f"There is a task '{name}' already. Choose another name.")
    path, rows = _write(output / f"{name}.yaml", "task.yaml.txt", name=name), output / f"{name}.csv"
    if rows.exists():
        note(f"Wrote {path}, which reads your {rows}. Edit it, and then:")
    else:
        demo = read_json_lines(builtin_folder() / "demo" / "test.jsonl")
        write_atomically(rows, csv_table([{"text": row["text"], "label": row["label"]} for _, row in demo]))
        note(f"Wrote {path}, and built-in reviews into {rows}. Put your own rows there, edit the task, and then:")
    note(f"  cfbench validate {shlex.quote(str(path))}")
    note(f"  cfbench evaluate --task {shlex.quote(str(path))} --profile quick --method gradnorm2,random --limit 20")


def _write(path: Path, template: str, **values: str) -> Path:
    if path.exists():
        raise UserError(f"{path} exists. Choose another name, or another folder with --output.")
    ensure_writable(path.parent, "Give another folder with --output.")
    text = (resources.files("cfbench.cli") / "templates" / template).read_text("utf-8")
    write_atomically(path, Template(text).substitute(values))
    return path
