"""A file of scores in the place of a method."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from cfbench.attribution.choosing import ChosenMethod
from cfbench.attribution.registry import Method, Passes, is_name
from cfbench.attribution.score_files import read_score_file
from cfbench.errors import UserError


def outside_methods(given: Sequence[str], taken: Collection[str]) -> list[ChosenMethod]:
    """Each is FILE or NAME=FILE. The names of methods are `taken`: a file must not pass for one of them."""
    chosen: dict[str, ChosenMethod] = {}
    for text in dict.fromkeys(given):
        name, path = _named(text, taken)
        if name in chosen:
            raise UserError(f"Two files of scores are called '{name}'. Name one, as in --attributions other={path}")
        file = read_score_file(path)
        method = Method(name, _from_a_file, batched=False, version=1, passes=lambda units: Passes())
        chosen[name] = ChosenMethod(name, method, {}, {"name": name, "file": file.digest}, file=file)
    return list(chosen.values())


def _named(text: str, taken: Collection[str]) -> tuple[str, Path]:
    name, equals, rest = text.partition("=")
    if not (is_named := equals and not Path(text).exists()):
        name, rest = re.sub(r"(\.samples)?(\.\w+)?(\.gz)?$", "", Path(text).name, count=1), text
        name = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "scores"
    if not (path := Path(rest).expanduser()).is_file():
        raise UserError(f"There is no file {path}. 'cfbench export' writes the rows that it needs to hold.")
    if is_named and (name in taken or not is_name(name)):
        raise UserError(
            f"'{name}' can't name the scores in {path}. Use letters, digits and hyphens, and no method's name."
        )
    return (f"{name}-file" if name in taken or not is_name(name) else name), path


def _from_a_file(_item: object) -> None:
    """Scores that were computed elsewhere."""
    raise AssertionError("they are read, and never computed")
