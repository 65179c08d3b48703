"""Checking a file by its kind. Each check yields a line for what it found sound, and raises at the first fault."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cfbench.attribution.choosing import chosen_method
from cfbench.attribution.registry import find_methods, method_files, methods_in
from cfbench.attribution.score_files import read_score_file
from cfbench.config.files import read_yaml, yaml_files
from cfbench.config.profile import load_profile, profile_files
from cfbench.config.settings import NameWithOptions
from cfbench.config.task import TaskIndex, load_task_file
from cfbench.core.errors import UserError, unknown
from cfbench.core.files import import_file
from cfbench.data.tables import SUFFIXES, plain_suffix
from cfbench.data.text_files import opened
from cfbench.results.auditing import audited
from cfbench.results.files import samples_path, summaries_in, summary_files


def check_path(path: Path, choices: Sequence[NameWithOptions], include_paths: Sequence[Path]) -> Iterator[str]:
    suffix = plain_suffix(path)
    if path.is_dir():
        files = [*method_files(path), *yaml_files(None, [path], "task", "profile")]
        if not (has_results := summaries_in(path)) and not files:
            raise UserError(f"{path} holds no method, task, profile or result. Give the folder that does.")
        for file in files:
            yield from check_path(file, choices, [*include_paths, path])
        yield from _results(path) if has_results else ()
    elif suffix == ".py":
        yield from _methods(path, choices)
    elif suffix in (".yaml", ".yml"):
        yield _task_or_profile(path, include_paths)
    elif suffix == ".json" and not _holds_scores(path):
        yield from _results(path)
    elif suffix in SUFFIXES:
        yield f"{path}: {len(read_score_file(path).rows)} rows of scores are well formed."
    else:
        raise UserError(
            f"Can't tell what {path} is. Give a .py or .yaml file, a result, a file of scores, or a folder."
        )


def _holds_scores(path: Path) -> bool:
    """Tells a .json file of scores from a result's summary, which states its format's version first."""
    with opened(path) as file:
        return not samples_path(path).exists() and b'"format_version"' not in file.read(512)


def _methods(path: Path, choices: Sequence[NameWithOptions]) -> Iterator[str]:
    module = import_file(path)
    own = {name: one for name, one in methods_in([module]).items() if path.samefile(one.marked_in or one.file)}
    if not own:
        raise UserError(f"{path} has no function with @method. 'cfbench new method NAME' writes one to start from.")
    methods_in([*(one.function for one in find_methods().values()), module])  # refuses a name that is taken
    for choice in choices:
        if choice.name not in own:
            raise unknown(f"method in {path}:", choice.name, own)

    from cfbench.attribution.validation import check_method

    for choice in choices or map(NameWithOptions, own):
        tried = check_method(chosen_method(choice.label, own[choice.name], own[choice.name].options(choice.options)))
        yield (
            f"{path}: {choice.label} passes on a tiny {' and '.join(tried)}: a finite score for each unit, "
            "the same twice and in any batch, and the model as it was."
        )


def _task_or_profile(path: Path, include_paths: Sequence[Path]) -> str:
    content = read_yaml(path)
    if "profile" in content:
        return f"{path}: the profile {load_profile(str(path)).profile} is sound."
    if "group" in content:
        tasks = TaskIndex([*include_paths, path.parent]).load([str(content["group"])])
        return f"{path}: the group {content['group']} has {len(tasks)} sound tasks."
    task, known = load_task_file(path), profile_files(include_paths)
    for name in task.profiles.keys() & known.keys():
        load_profile(name, task, include_paths)
    return f"{path}: the task {task.task} is sound. 'cfbench evaluate --dry-run' reads its data too."


def _results(path: Path) -> Iterator[str]:
    results = [audited(file).summary.method for file in summary_files([path])]
    yield f"{path}: {len(results)} result{'s' * (len(results) != 1)}, with figures that follow from the records."
