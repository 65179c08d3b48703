"""From what was asked for to methods with all their options set."""

import hashlib
import inspect
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cfbench.attribution.registry import Method, Passes
from cfbench.attribution.score_files import ScoreFile
from cfbench.attribution.sources import Source, built_in_sources, read_source
from cfbench.config.choices import Choice
from cfbench.config.profile import PredictorSpec, Profile
from cfbench.config.task import Task
from cfbench.console import note
from cfbench.digests import digest
from cfbench.errors import UserError, brief, unknown
from cfbench.models.functions import is_function

# An editor's label never begins with a colon.
DONORS = ":donors"
NO_MODEL = "A plain function has no tokens, gradients or layers."
SLOW = "Sampling with a generator or donors takes hours, so ask for that by name."


def generator_label(name: str) -> str:
    return f":generator {name}"


@dataclass(frozen=True)
class ChosenMethod:
    label: str
    method: Method
    options: dict[str, Any]
    identity: dict[str, Any]  # taken at once, since the method's file may be edited while the run goes on
    depends_on: dict[str, str] = field(default_factory=dict)  # library versions, and hashes of files that options name
    file: ScoreFile | None = None  # where its scores were computed elsewhere
    is_built_in: bool = False  # and unedited, so that it is known to leave the model as it was

    @property
    def aid(self) -> str | None:
        """The label of what it uses besides the predictor."""
        return generator_label(self.generator) if self.generator else self.method.uses and DONORS

    @property
    def generator(self) -> str | None:
        return str(self.options["generator"]) if self.method.uses == "generator" else None

    def passes(self, units: int) -> Passes | None:
        try:
            return Passes(*self.method.passes(units, **self.options)) if self.method.passes else None
        except (Exception, SystemExit) as error:
            raise UserError(
                f"The 'passes' of {self.label} fails ({brief(error)}). It must take the number of units and the "
                "method's options, and return a cfbench.Passes."
            ) from error

    def rows(self, units: int) -> int:
        """Its cost in forward passes. A method that doesn't say is taken to be like erasure."""
        passes = self.passes(units)
        return passes.scores + 3 * passes.gradients + passes.fills if passes else units


def chosen_method(label: str, method: Method, options: dict[str, Any]) -> ChosenMethod:
    if method.in_memory:  # so its stored scores are never used again
        source = Source(digest(inspect.unwrap(method.function).__code__.co_code.hex()), {"call": uuid.uuid4().hex})
    else:
        source = read_source(method.file, *filter(None, [method.marked_in]))
    recorded = built_in_sources().get(source.digest)
    identity = {
        "name": method.name,
        "version": method.version,
        "source": recorded or source.digest,
        "options": {key: _plain(value) for key, value in options.items()},
    }
    return ChosenMethod(
        label, method, options, identity, source.libraries | _files_named(options), None, bool(recorded)
    )


def _files_named(options: dict[str, Any]) -> dict[str, str]:
    hashes = {}
    for name, value in options.items():
        if isinstance(value, str | Path) and os.path.isfile(value):  # noqa: PTH113 (it takes any text)
            with Path(value).open("rb") as file:
                hashes[f"option {name}"] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def _plain(value: Any) -> Any:
    """The same in every process: a default that is a function or an object prints with its address."""
    if isinstance(value, int | float | str | None):
        return value
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(sorted(value, key=repr) if isinstance(value, Set) else value))


def choose_methods(
    choices: Sequence[Choice],
    known: dict[str, Method],
    profile: Profile,
    task: Task,
    predictor: PredictorSpec | None = None,
    unaided: bool = False,
    skips_misfits: bool = False,
) -> list[ChosenMethod]:
    """`predictor` takes the profile's place. Where `unaided`, 'all' is those that need no generator or donors."""
    predictor = predictor or profile.predictor
    chosen, left_out = {}, defaultdict(list)
    for asked in choices:
        for choice in [Choice(name) for name in sorted(known)] if asked.label == "all" else [asked]:
            if choice.name not in known:
                raise unknown("method", choice.name, known)
            method = known[choice.name]
            options = method.options(profile.method_options.get(choice.name, {}) | choice.options)
            one = chosen_method(choice.label, method, options)
            misfit, slow = _misfit(method, predictor), SLOW * bool(unaided and method.uses)
            lack = misfit or _lack(one, profile, task)
            reason = misfit or slow or lack or method.only_by_name
            if (reason and choice is not asked) or (misfit and (skips_misfits or misfit == NO_MODEL)):
                left_out[reason].append(choice.label)
            elif lack:
                raise UserError(f"{choice.label} can't run: {lack}")
            else:
                chosen[choice.label] = one
    for reason, labels in left_out.items():
        if labels := [label for label in labels if label not in chosen]:
            note(f"Leaving out {', '.join(labels)} on {task.task}. {reason}")
    return list(chosen.values())


def _misfit(method: Method, predictor: PredictorSpec) -> str:
    if is_function(predictor.model):
        return NO_MODEL * ("function" not in method.predictors or bool(method.architectures))
    if not method.is_choosy:  # finding out may take a question to the hub
        return ""
    from cfbench.predictors.source import resolve_source

    source = resolve_source(predictor)
    if source.family not in method.predictors:
        return f"It takes a {' or '.join(method.predictors)} predictor, and {source.model} is a {source.family} one."
    if method.architectures and source.architecture not in method.architectures:
        return f"{source.model} has the architecture '{source.architecture}', not {', '.join(method.architectures)}."
    return ""


def _lack(chosen: ChosenMethod, profile: Profile, task: Task) -> str:
    if chosen.generator and chosen.generator not in profile.generators:
        return f"{unknown('generator', chosen.generator, profile.generators)} The profile's 'generators' names them."
    is_tuned = chosen.generator and profile.generators[chosen.generator].training
    if (is_tuned or chosen.aid == DONORS) and not task.training_split:
        return f"There are no training texts. Add a 'training_split' to the task '{task.task}'."
    return ""
