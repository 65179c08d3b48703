"""Running an entry's code in a process of its own, and scoring what it returns in this one.

That process gets the examples without their gold labels, and returns attributions as JSON. So nothing that the code
does to the model or to cfbench in memory can reach the edits or the verdicts. It is no sandbox: the process has this
one's rights to files and to the network.
"""

import gc
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, ValidationError

from cfbench.attribution.choosing import ChosenMethod
from cfbench.attribution.item import Item
from cfbench.attribution.registry import Method, Passes, find_methods
from cfbench.attribution.running import Attribution
from cfbench.config.settings import Settings, parse_names
from cfbench.core.cache import Cache
from cfbench.core.digests import digest
from cfbench.core.errors import UserError
from cfbench.core.text import Example
from cfbench.leaderboard.running import Job, plan_of, run_afresh
from cfbench.leaderboard.suites import Suite
from cfbench.results.schema import BASELINE, Result
from cfbench.run.driver import explain, require_predictions
from cfbench.run.recording import total_cost
from cfbench.run.runner import started
from cfbench.run.validation import check_path


class Request(BaseModel):
    suite: Suite
    include_paths: list[Path]
    is_review: bool  # then every new method is validated and runs, with its default options if no label names it
    jobs: list[Job]  # without gold labels


class Reply(BaseModel):
    refusal: str | None = None
    checks: list[str] = []  # a line for each validation that passed
    attributions: list[dict[str, dict[str, Attribution]]] = []  # for each job, by method and example


def run_isolated(
    suite: Suite, include_paths: Sequence[Path], jobs: Sequence[Job], is_review: bool = False
) -> tuple[list[str], list[list[Result]]]:
    """Return the lines of the validations, and each job's results: those of its `labels`, and then those `beside`.

    A method is left out of a job if it has no code there or doesn't suit the predictor.
    """
    asked = [job._replace(examples=[Example(one.content) for one in job.examples]) for job in jobs]
    reply = _ask(Request(suite=suite, include_paths=[*include_paths], is_review=is_review, jobs=asked))
    if reply.refusal:
        raise UserError(reply.refusal)
    if len(reply.attributions) != len(jobs):
        raise UserError("The process that ran the entry's code left out some runs. Run 'cfbench validate' on its file.")
    for label, own in (one for by_label in reply.attributions for one in by_label.items()):
        if fault := next((one for one in own.values() if one.changed_the_model), None):
            raise UserError(f"{label} is refused, because {fault.error}.")
    scored = zip(jobs, reply.attributions, strict=True)
    return reply.checks, [_scored(suite, include_paths, job, by_label) if by_label else [] for job, by_label in scored]


def _scored(
    suite: Suite, include_paths: Sequence[Path], job: Job, by_label: Mapping[str, Mapping[str, Attribution]]
) -> list[Result]:
    settings = Settings(include_paths=include_paths, methods=job.beside or [BASELINE], imports_methods=False)
    plan = plan_of(suite, job.run, settings, job.twin_seed)
    methods = [replaying(label, own) for label, own in by_label.items()]
    results = run_afresh(replace(plan, methods=[*methods, *(plan.methods if job.beside else ())]), job.examples)
    for result, own in zip(results, by_label.values(), strict=False):
        result.summary.cost = total_cost(list(own.values()))
    return results


def _ask(request: Request) -> Reply:
    with TemporaryDirectory() as folder:
        asked, replied = Path(folder, "request.json"), Path(folder, "reply.json")
        asked.write_text(request.model_dump_json(), "utf-8")
        # It imports the same cfbench as this process, and not one in the working directory, which may be the entry's.
        command = [sys.executable, "-P", "-m", __name__, str(asked), str(replied)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        status = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=False).returncode
        try:
            return Reply.model_validate_json(replied.read_bytes())
        except (OSError, ValidationError) as error:
            raise UserError(
                f"The process that ran the entry's code ended with status {status}, and gave no scores. "
                "Run 'cfbench validate' on the method's file."
            ) from error


def replaying(label: str, attributions: Mapping[str, Attribution]) -> ChosenMethod:
    """Make a method that returns these scores, so that the pipeline checks them like any other method's."""
    method = Method(label, partial(_stored, attributions), batched=False, version=1, passes=lambda _: Passes())
    scores = digest(sorted((id_, one.scores) for id_, one in attributions.items()))  # which keys them in the cache
    return ChosenMethod(label, method, {}, {"name": label}, depends_on={"scores": scores})


def replaying_result(result: Result) -> ChosenMethod:
    stored = {record.id: Attribution(record.scores, record.error, False, 0, 0, 0) for record in result.records}
    return replaying(result.summary.method, stored)


def _stored(attributions: Mapping[str, Attribution], item: Item) -> Any:
    if (found := attributions[item.id]).scores is None:
        raise UserError(found.error)
    return found.scores


# In the entry's process


def _answer(request: Request) -> Reply:
    known, reply = find_methods(request.include_paths), Reply()
    if request.is_review:
        new = _validated(known, {label for job in request.jobs for label in job.labels}, reply.checks)
        small = {(job.run.name, label) for job in request.jobs if job.is_small for label in job.labels}
        request.jobs = [
            job._replace(labels=[label for label in new if ((job.run.name, label) in small) == job.is_small])
            for job in request.jobs
        ]
    for job in request.jobs:
        labels = [label for label in job.labels if label.partition(":")[0] in known]
        reply.attributions.append(_attributions(request, job, labels) if labels else {})
    return reply


def _attributions(request: Request, job: Job, labels: list[str]) -> dict[str, dict[str, Attribution]]:
    settings = Settings(methods=labels, include_paths=request.include_paths)
    if not (plan := plan_of(request.suite, job.run, settings, job.twin_seed)).methods:
        return {}
    with TemporaryDirectory() as folder, started([plan], Cache(Path(folder))) as (run,):
        return explain(run, job.examples, plan.limit, require_predictions).attributions


def _validated(known: Mapping[str, Method], labels: set[str], checks: list[str]) -> list[str]:
    """Validate each method that is not built in, add the outcomes to `checks`, and return the methods' labels."""
    built_in, new = find_methods(), []
    for name in sorted(known.keys() - built_in.keys()):
        variants = sorted(label for label in labels if label.partition(":")[0] == name) or [name]
        lines = check_path(known[name].marked_in or known[name].file, parse_names(variants), ())
        checks += [line.partition(": ")[2] for line in lines]
        new += variants
    return new


def _main(asked: str, replied: str) -> None:
    gc.freeze()  # spares the garbage collector the libraries' objects
    try:
        reply = _answer(Request.model_validate_json(Path(asked).read_bytes()))
    except UserError as error:
        reply = Reply(refusal=str(error))
    Path(replied).write_text(reply.model_dump_json(), "utf-8")


if __name__ == "__main__":
    _main(*sys.argv[1:])
