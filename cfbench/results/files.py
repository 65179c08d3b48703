"""Result files: locating, reading, auditing, merging and writing them, and their compact form.

Each result is a summary (METHOD.json) beside its records (METHOD.samples.jsonl). Saving merges with an earlier run of
the same method where possible, and otherwise renames the earlier files, so no result is ever lost.
"""

import glob
import gzip
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from sys import intern
from typing import Any, NoReturn, Self

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field, model_validator

from cfbench.config.files import validated
from cfbench.core import migration
from cfbench.core.console import warn
from cfbench.core.digests import digest
from cfbench.core.errors import UserError, brief
from cfbench.core.files import file_name, write_atomically
from cfbench.core.selection import rank_units
from cfbench.core.text import Span, example_id
from cfbench.results.measure import measures
from cfbench.results.schema import GRADING_VERSION, ORACLE, Record, Result, Search, Setup, Step, Summary, Trajectory
from cfbench.results.scores import grade_answer, ranking_scores, summary_figures

SAMPLES_SUFFIX, PACKED_SUFFIX = ".samples.jsonl", ".samples.jsonl.gz"


def setup_folder(output: Path, task: str, setup: Setup) -> Path:
    model = re.split(r"[/\\]", setup.predictor["name"].rstrip("/\\"))[-1]
    return output / task / f"{file_name(model)}-{setup.id_on(task)}"


def placed(output: Path, task: str, setup: Setup) -> Setup:
    """Return the set-up with its id in this folder of results: that of an equal one there, or else a new one."""
    new = setup.model_copy(update={"id": ""})
    folder = setup_folder(output, task, new)
    stem = folder.name.rpartition("-")[0]
    others = [] if folder.exists() else sorted(folder.parent.glob(f"{glob.escape(stem)}-*/"))
    equal = (one.id for one in map(_setup_in, others) if one and one.content == setup.content)
    return setup.model_copy(update={"id": next(equal, new.id_on(task))})


def _setup_in(folder: Path) -> Setup | None:
    for path in sorted(folder.glob("*.json")):
        with suppress(
            OSError, ValueError, TypeError, KeyError, UserError
        ):  # it is reported when it is read as a result
            content = json.loads(path.read_bytes())
            migrate = migration.detection if "detection_format_version" in content else migration.summary
            return Setup.model_validate(migrate(content, path)["setup"])
    return None


def summary_path(output: Path, summary: Summary) -> Path:
    return setup_folder(output, summary.task, summary.setup) / f"{file_name(summary.method)}.json"


def samples_path(summary: Path) -> Path:
    """Return the samples file that belongs to a summary file. Submitted results have a compressed one."""
    plain, packed = summary.with_suffix(SAMPLES_SUFFIX), summary.with_suffix(PACKED_SUFFIX)
    return packed if packed.exists() and not plain.exists() else plain


def summary_files(paths: Sequence[Path]) -> list[Path]:
    """Return the summary files among the paths, searching folders at any depth."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} doesn't exist. Give the folder that 'cfbench evaluate --output' wrote.")
        if not (summaries := summaries_in(path) if path.is_dir() else [path]):
            raise UserError(f"There are no results in {path}. Make some with 'cfbench evaluate --output {path}'.")
        files += summaries
    return list({file.resolve(): file for file in files}.values())


def summaries_in(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.rglob("*.json")) if _is_summary(file)]


def _is_summary(path: Path) -> bool:
    if samples_path(path).exists():
        return True
    # A summary that has lost its samples must be reported, whereas unrelated JSON files are skipped.
    with path.open("rb") as file:
        opening = file.read(512)
    return b'"format_version"' in opening and b'"method"' in opening


def read_results(paths: Sequence[Path]) -> list[Result]:
    return list(map(read_result, summary_files(paths)))


def read_result(path: Path) -> Result:
    """Read a result, check its summary against its records, and recompute its figures from them."""
    return checked_result(path, *read_stored(path))


def read_stored(path: Path, expands: bool = True) -> tuple[Summary, list[Record]]:
    """Return a summary and its records in this release's format, without checking that they agree.

    Without `expands`, a compact result's records stay `_CompactRecord`s.
    """
    samples, records = samples_path(path), []
    try:
        summary = validated(Summary, migration.summary(json.loads(path.read_bytes()), path), str(path))
        form = _CompactRecord if summary.compact else Record
        with gzip.open(samples) if samples.suffix == ".gz" else samples.open("rb") as file:
            for number, line in enumerate(filter(bytes.strip, file), start=1):
                try:
                    record = form.model_validate_json(line)
                except ValueError:  # validate again, more slowly, for a message that names the row and the key
                    record = validated(form, json.loads(line), f"{samples}, row {number}")
                if expands and isinstance(record, _CompactRecord):
                    record = validated(Record, record.expanded(summary.setup), f"{samples}, row {number}")
                records.append(record)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise UserError(f"Can't read {path} with its samples file ({brief(error)}). Run that method again.") from error
    return summary, records


def checked_result(path: Path, summary: Summary, records: list[Record]) -> Result:
    """Return the result with figures recomputed from its records. Refuse a summary that claims other scores."""

    def refuse(problem: str) -> NoReturn:
        raise UserError(f"{path} doesn't agree with {samples_path(path).name}: {problem}. Run that method again.")

    # If a run was stopped between writing its two files, the samples hold a strategy that the summary lacks.
    for record in records:
        for name in record.strategies.keys() - summary.results.keys():
            del record.strategies[name]
    ids = {record.id for record in records}
    if (distinct := len(set(map(example_id, ids)))) != summary.n or len(ids) != len(records):
        refuse(f"it counts {summary.n} examples, and the samples have {distinct} in {len(records)} rows")
    strategies = summary.results.keys()
    if summary.strategies.keys() != strategies or any(record.strategies.keys() != strategies for record in records):
        refuse("they hold different strategies")
    if any(record.decision != summary.setup.decision for record in records):
        refuse(f"it explains a {summary.setup.decision} for each example, and the samples don't")
    if isinstance(records[0], _CompactRecord):  # the other figures need whole records, so they stay as submitted
        scores = {name: ranking_scores(records, name, summary.setup.selection) for name in strategies}
        changes = {"results": {name: summary.results[name].model_copy(update=own) for name, own in scores.items()}}
    else:
        changes = summary_figures(records, summary.setup)
    recomputed = summary.model_copy(update=changes)
    for strategy, claimed in summary.results.items():
        actual = recomputed.results[strategy]
        for name, value, claim in (
            ("mask_percent", actual.mask_percent, claimed.mask_percent),
            ("flip_rate", actual.flip_curve.get(summary.setup.levels[-1]), claimed.flip_rate),
            *(("flip_curve", share, claimed.flip_curve.get(level, -1)) for level, share in actual.flip_curve.items()),
            *([] if claimed.drop is None else [("drop", actual.drop, claimed.drop)]),
        ):
            if value != claim and (value is None or claim is None or not abs(value - claim) < 1e-6):
                found, said = ("none" if one is None else f"{one:g}" for one in (value, claim))
                refuse(f"the samples give another {name} under {strategy} ({found}, not {said})")
    return Result(recomputed, records)


def save_result(output: Path, result: Result) -> Result:
    """Merge the result with any earlier run of the same method and set-up, write it, and return what was written."""
    setup = placed(output, result.summary.task, result.summary.setup)
    result = Result(result.summary.model_copy(update={"setup": setup, "compact": False}), result.records)
    path = summary_path(output, result.summary)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        if path.exists():
            result = _with_earlier(result, path)
        # The summary is written last, because readers find a result by its summary.
        write_atomically(path.with_suffix(SAMPLES_SUFFIX), (f"{record_json(record)}\n" for record in result.records))
        write_atomically(path, f"{result.summary.model_dump_json(indent=2)}\n")
    return result


def record_json(record: Record, is_brief: bool = False) -> str:
    """Return a record as one line of JSON. With `is_brief`, absent texts are omitted instead of written as null.

    The line is ASCII, so that no reader mistakes a Unicode line separator in a text for the end of the row.
    """
    row = record.model_dump(mode="json")
    return json.dumps(_without_empty_texts(row) if is_brief else row)


def _without_empty_texts(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or key not in ("fields", "prompt")}
        return {key: _without_empty_texts(item) for key, item in kept.items()}
    return list(map(_without_empty_texts, value)) if isinstance(value, list) else value


def _with_earlier(result: Result, path: Path) -> Result:
    """Merge the result with the one stored at `path`. A stored result that would lose data is renamed first."""
    try:
        reason = conflict(result, earlier := read_result(path))
    except UserError as error:
        reason = f"could not be read ({error})"
    if reason:
        set_aside(path, reason)
        return result
    if editors := superseded(result, earlier):
        set_aside(path, f"was scored by another {editors[0]} editor")
    elif _has_other_likelihoods(result, earlier):
        set_aside(path, "has out-of-distribution rates from another model")
    return joined(result, earlier)


def set_aside(path: Path, reason: str) -> None:
    """Rename a result file, with its samples if it has any, and warn the user."""
    suffix = next(f".replaced-{n}" for n in count(1) if not path.with_name(f"{path.name}.replaced-{n}").exists())
    for file in (path, samples_path(path)):
        if file.exists():
            file.replace(file.with_name(file.name + suffix))
    warn(f"The earlier {path.name} {reason}. It is now {path}{suffix}")


def conflict(result: Result, earlier: Result) -> str:
    """Return the reason why two results can't be merged, or "" if they can."""
    if earlier.summary.method_identity != result.summary.method_identity:
        return "came from other code or options"
    by_id = {record.id: record for record in earlier.records}
    is_same = all(_same_scores(record, by_id.get(record.id), result.summary.setup) for record in result.records)
    return "" if is_same else "has other scores"


def superseded(result: Result, earlier: Result) -> list[str]:
    """Return the strategies that both results name, but ran with different editors."""
    old = earlier.summary.strategies
    return [name for name, identity in result.summary.strategies.items() if old.get(name, identity) != identity]


def _has_likelihoods(result: Result) -> bool:
    return any(record.nll is not None for record in result.records)


def _has_other_likelihoods(result: Result, earlier: Result) -> bool:
    """Return whether both results have likelihoods, but from different models, so that they can't be compared."""
    return result.summary.ood_model != earlier.summary.ood_model and all(map(_has_likelihoods, (result, earlier)))


def _without_likelihoods(record: Record) -> Record:
    record = record.model_copy(update={"nll": None}, deep=True)
    for step in record.steps():
        step.nll = None
    return record


def joined(result: Result, earlier: Result) -> Result:
    """Merge two runs of one method on the same examples, keeping everything that either of them measured.

    Only the likelihoods of one model are kept.
    """
    summary, by_id = result.summary, {record.id: record for record in earlier.records}
    if _has_other_likelihoods(result, earlier):
        by_id = {id_: _without_likelihoods(record) for id_, record in by_id.items()}
    same = [name for name, identity in summary.strategies.items() if earlier.summary.strategies.get(name) == identity]
    records = []
    for record in result.records:
        old = by_id[record.id]
        fuller = {name: _merged_search(record.strategies[name], old.strategies[name]) for name in same}
        nll = old.nll if record.nll is None else record.nll
        lds = max(record.lds, old.lds, key=lambda own: len(own.masks) if own else 0)
        searches = old.strategies | record.strategies | fuller
        records.append(record.model_copy(update={"strategies": searches, "nll": nll, "lds": lds}))
    changes = summary_figures(records, summary.setup)
    changes["ood_model"] = (summary if _has_likelihoods(result) else earlier.summary).ood_model
    changes["strategies"] = earlier.summary.strategies | summary.strategies
    changes["metric"] = "drop" if "drop" in (earlier.summary.metric, summary.metric) else summary.metric
    by_drop = {name for one in (summary, earlier.summary) for name in one.strategies if one.metric_of(name) == "drop"}
    changes["by_flips"] = [name for name in changes["strategies"] if by_drop and name not in by_drop]
    timed = earlier.summary.step_seconds.keys() - superseded(result, earlier)
    changes["step_seconds"] = {
        name: earlier.summary.step_seconds[name] for name in sorted(timed)
    } | summary.step_seconds
    return Result(summary.model_copy(update=changes), records)


def _same_scores(record: Record, earlier: Record | None, setup: Setup) -> bool:
    """Return whether two records have the same prediction and scores, up to rounding that selects the same units.

    Comparing code and options is not enough, because a method's scores can also depend on data that it reads.
    """
    if earlier is None or earlier.textless[:2] != record.textless[:2]:
        return False
    new, old = np.array(record.scores or []), np.array(earlier.scores or [])
    if new.shape != old.shape or not np.allclose(new, old, rtol=0, atol=1e-3 * np.abs(new).max(initial=0)):
        return False
    new_order, old_order = (rank_units(scores, setup.seed, record.id) for scores in (new, old))
    select = setup.selection.select
    return all(select(new_order, level) == select(old_order, level) for level in setup.levels)


def _merged_search(new: Search, old: Search) -> Search:
    """Merge two searches, so that a plain run keeps the extra levels, likelihoods and controls of an earlier one."""
    steps = max(new.steps, old.steps, key=_completeness)
    flipped_at = new.flipped_at if steps is new.steps else old.flipped_at
    return Search(
        flipped_at=flipped_at, steps=steps, controls=old.controls | new.controls, bounds=new.bounds or old.bounds
    )


def _completeness(steps: list[Step]) -> tuple[int, bool]:
    return len(steps), any(step.nll is not None for step in steps)


# Auditing a stored result: its summary must follow from its records, and each record's edits from its scores

INTERVAL_TOLERANCE = 0.06  # as a fraction of the interval's width; NumPy versions may draw different resamples


def audited(path: Path) -> Result:
    """Read a result, and raise UserError at the first figure or record that is inconsistent."""
    claimed, records = read_stored(path)
    result = checked_result(path, claimed, records)
    for problem in _differences(claimed.model_dump(), result.summary.model_dump(), ""):
        raise UserError(f"{path}: {problem}. Run that method again.")
    for record in result.records:
        measured = (measure.faults(record, claimed.setup) for measure in measures())
        for problem in chain(_prediction_faults(record, claimed), *measured, _faults(record, claimed)):
            raise UserError(f"{path}: in the example {record.id}, {problem}. Run that method again.")
    return result


def _differences(claimed: Any, actual: Any, name: str) -> Iterator[str]:
    """Yield a phrase for each value in the stored summary that differs from the recomputed one.

    A figure that is absent claims nothing, and every reader computes it from the records.
    """
    if claimed is None:
        return
    if isinstance(claimed, dict) and isinstance(actual, dict):
        for key in actual | claimed:
            yield from _differences(claimed.get(key), actual.get(key), f"{name}.{key}".lstrip("."))
    elif isinstance(claimed, tuple) and isinstance(actual, tuple):
        if not np.allclose(claimed, actual, rtol=0, atol=1e-6 + INTERVAL_TOLERANCE * np.ptp(actual)):
            yield f"it says that {name} is {claimed}, and its records give {actual}"
    elif claimed != actual and not (
        _is_number(claimed) and _is_number(actual) and math.isclose(claimed, actual, abs_tol=1e-6)
    ):
        yield f"it says that {name} is {claimed}, and its records give {actual}"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _prediction_faults(record: Record, summary: Summary) -> Iterator[str]:
    """Yield a phrase for each way in which what a record says of its choice or answer is inconsistent."""
    if (choice := record.choice) and record.fields:
        options: dict[int | None, str] = dict(enumerate(record.content.options))
        named = [options.get(position) for position in (choice.target, choice.foil, choice.gold)]
        if len(options) != choice.options or named != [record.target, record.foil, record.gold]:
            yield "the options' positions don't match their texts"
    if (answer := record.answer) and record.fields:
        if answer.digest != digest(record.id, record.target):
            yield "the answer doesn't match its digest"
        grades = grade_answer(record.target, answer.gold or ())
        if summary.grading_version == GRADING_VERSION and (answer.exact_match, answer.f1) != grades:
            yield "the answer has another exact match or F1"
    allowed = {None} if not answer else {True, False} if record.can_flip else {False}
    if any(step.answer_lost not in allowed for step in record.steps() if step.margin is not None):
        yield "an edit's answer_lost doesn't fit the prediction"


def _faults(record: Record, summary: Summary) -> Iterator[str]:
    """Yield a phrase for each way in which a record's searches break the protocol."""
    if record.scores is None:
        if any(search.flipped_at or search.steps for search in record.strategies.values()):
            yield "the method failed, and yet there are edits"
        return
    if len(record.scores) != len(record.units) or not np.isfinite(record.scores).all():
        yield "there is not one finite score for each unit"
    ranking = rank_units(np.array(record.scores), summary.setup.seed, record.id)
    levels, basis = summary.setup.selection, "edits" if record.answer else "margins"
    for strategy, search in record.strategies.items():
        by_level, replayed = search.by_level(), Trajectory()
        for steps in by_level.values():
            replayed.add(*steps)
        reached = tuple(by_level)
        if search.flipped_at != replayed.flipped_at:
            yield f"the {basis} under {strategy} give another flipped_at than {search.flipped_at}"
        if reached != levels.values[: len(reached)] or (search.flipped_at is None and reached != levels.values):
            yield f"the search under {strategy} leaves out a level"
        edits = summary.strategies[strategy].get("edits", 1)
        if len(search.steps) != edits * len(reached) or any(len(steps) != edits for steps in by_level.values()):
            yield f"the search under {strategy} has another number of edits at a level than {edits}"
        if any(tuple(step.selected) != levels.select(ranking, step.percent) for step in search.steps):
            yield f"the units selected under {strategy} are not those with the highest scores"


# Results without their records, so that many of them fit in memory at once


class LazyResult(Result):
    """A stored result that keeps only what a ranking needs, and reads its file again whenever `records` is used.

    A whole result of 100 short texts takes about 1.2 MB, nearly all of it for texts, scores and steps. The rows of
    a compact result are not expanded, which is several times faster. Its scores are recomputed all the same, and
    `audited` checks its other figures.
    """

    def __init__(self, path: Path, whole: Result | None = None) -> None:
        whole = whole or checked_result(path, *read_stored(path, expands=False))
        self.path, self.summary = path, whole.summary
        self._ids = tuple(map(intern, whole.ids))  # all methods of a set-up then share these strings
        self._fingerprints, self._has_texts = whole.fingerprints, whole.has_texts
        self._flips = {
            (strategy, control): whole.flips(strategy, control)
            for strategy, search in whole.records[0].strategies.items()
            for control in ("", *search.controls)
            if not control or whole.has_control(strategy, control)
        }
        self._drops = {key: whole.drops(*key) for key in self._flips if key[1] in ("", ORACLE)}

    @property
    def records(self) -> list[Record]:  # type: ignore[override]
        return read_result(self.path).records

    @property
    def ids(self) -> tuple[str, ...]:
        return self._ids

    @property
    def has_texts(self) -> bool:
        return self._has_texts

    @property
    def fingerprints(self) -> np.ndarray:
        return self._fingerprints

    def flips(self, strategy: str, control: str = "") -> np.ndarray:
        return self._flips[strategy, control]

    def drops(self, strategy: str, control: str = "") -> np.ndarray:
        return self._drops[strategy, control]

    def has_control(self, strategy: str, control: str) -> bool:
        return (strategy, control) in self._flips


def read_lazily(paths: Sequence[Path]) -> list[LazyResult]:
    """Read and check the results under the paths, holding only one result's records at a time."""
    return [LazyResult(path) for path in summary_files(paths)]


# The compact form of a samples file, which keeps a leaderboard's large results small
#
# A row differs from an ordinary one in three ways: keys with default values are left out, a unit is [field, start,
# end], and a search's steps are columns. The steps don't list their selected units, which follow from the scores.

DIGITS = 4  # significant ones; results from two processors already differ in the fifth


class _Columns(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, list[Any]] = Field(init=False)
    percent: list[int] = []
    margin: list[float | None] = []

    @model_validator(mode="after")
    def _has_whole_steps(self) -> Self:
        if len({len(self.percent), len(self.margin), *map(len, self.__pydantic_extra__.values())}) > 1:
            raise ValueError("the columns must have one length")
        return self


class _CompactSearch(Search):
    steps: _Columns = _Columns()  # type: ignore[assignment]

    def margins(self) -> tuple[list[int], list[float | None]]:
        return self.steps.percent, self.steps.margin


class _CompactRecord(Record):
    """A row as it is stored. It gives what a ranking needs, but its `units` and `steps` are not a `Record`'s."""

    units: list[tuple[str, int, int]]  # type: ignore[assignment]
    strategies: dict[str, _CompactSearch] = {}  # type: ignore[assignment]

    def unit_ends(self) -> list[int]:
        return [end for _, _, end in self.units]

    def expanded(self, setup: Setup) -> dict[str, Any]:
        """Return the fields of the whole `Record`."""
        ranking, searches = rank_units(np.array(self.scores or []), setup.seed, self.id), {}
        for name, search in self.strategies.items():
            selected = [setup.selection.select(ranking, level) for level in search.steps.percent]
            columns = dict(search.steps) | {"selected": selected}
            steps = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
            searches[name] = vars(search) | {"steps": steps}
        return vars(self) | {"units": [Span(*unit) for unit in self.units], "strategies": searches}


def shorten(record: Record) -> None:
    """Round the record's numbers, and remove its edits' probabilities, which no ranking uses.

    No sign changes, and different scores stay different.
    """
    record.margin, record.probability = _rounded(record.margin), record.probability and _rounded(record.probability)
    for step in record.steps():
        step.margin, step.probability = step.margin and _rounded(step.margin), None
    if scores := record.scores:
        candidates = ([_rounded(score, digits) for score in scores] for digits in range(DIGITS, 18))
        record.scores = next(rounded for rounded in candidates if len(set(rounded)) == len(set(scores)))


def _rounded(value: float, digits: int = DIGITS) -> float:
    return float(f"{value:.{digits}g}")


def compact_json(record: Record) -> str:
    """Return a record as one line of a compact samples file."""
    row = record.model_dump(mode="json", exclude_defaults=True)
    row["units"] = [[unit.field, unit.start, unit.end] for unit in record.units]
    for name, search in record.strategies.items():
        steps = search.model_dump(mode="json", include={"steps"})["steps"]
        keys = dict.fromkeys(key for step in steps for key, value in step.items() if key != "selected")
        columns = {key: [step.get(key) for step in steps] for key in keys}
        row["strategies"][name]["steps"] = {
            key: column for key, column in columns.items() if key == "margin" or any(one is not None for one in column)
        }
    return json.dumps(row, separators=(",", ":"))
