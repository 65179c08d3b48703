"""The rules that a result on the leaderboard must meet, and the record of which results were repeated.

That record lies beside the results, in a file that no submission may change.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, TypeVar

from cfbench.core.digests import digest, labels_digest
from cfbench.core.errors import UserError, brief
from cfbench.core.files import rewrite
from cfbench.leaderboard.suites import Pin, Suite, load_suite, run_name
from cfbench.results.boards import make_boards
from cfbench.results.files import audited, summary_files
from cfbench.results.findings import changed_keys
from cfbench.results.schema import BASELINE, ORACLE, Record, Result, Summary

ANCHORS = (BASELINE, "gradnorm2")  # an entry that uses its own trained weights must include these for comparison
DIFFERING_SHARE = 0.1  # of the examples or edits, on which another processor's rounding may give another outcome
MARGIN_TOLERANCE, EXCUSED_EDITS = 0.05, 2
# For rankings by drop. It is relative to the size of the margins, which a compact result has to four digits.
DROP_TOLERANCE = 0.001
FAST_PASSES = 10  # an entry that costs no more must run the whole sample
ALL_SUITES = "all"
MARKS_FILE = "repeated.json"
Marks = Mapping[str, int]  # the number of examples that were repeated, by `mark_of` each result
AnyResult = TypeVar("AnyResult", bound=Result)
Checked = list[tuple[Suite, dict[Path, Result]]]


def misfit(suite: Suite, result: Result) -> str:
    """Return a phrase that says how the result departs from the suite, or "" if it fits."""
    summary = result.summary
    if not (run := suite.run_of(summary)):
        return f"its task and profile are none of the suite's ({', '.join(run.name for run in suite.runs)})"
    if lacking := [name for name in suite.strategies if name not in summary.results]:
        return f"it lacks the strategies {', '.join(lacking)}"
    if suite.metric == "drop" and any(summary.results[name].drop is None for name in suite.strategies):
        return "it lacks some levels, and the suite is ranked by drop"
    if summary.method in run.ood and not all(summary.results[name].out_of_distribution for name in suite.strategies):
        return "it lacks the out-of-distribution rates"
    if (
        suite.oracle
        and summary.method == BASELINE
        and not all(result.has_control(one, ORACLE) for one in suite.strategies)
    ):
        return "it lacks the oracle"
    if summary.setup.selection != run.levels:
        return "it has other levels than the suite's"
    actual = summary.setup.model_dump() | {"dtype": summary.setup.predictor.get("dtype"), "examples": summary.n}
    wanted = {"seed": suite.seed, "method_seed": suite.seed, "unit": run.unit or suite.unit, "dtype": "float32"}
    if (
        (pin := suite.pin_of(summary))
        and (differing := set(result.ids) ^ set(pin.ids))
        and actual["seed"] == suite.seed
    ):
        verb = "lacks" if min(differing) in pin.ids else "adds"
        return f"it {verb} the example {min(differing)}, of {len(differing)} that differ from the suite's"
    limit = suite.limit_of(run, summary.method, summary.n)
    wanted |= pin.setup.model_dump(exclude={"id", "predictor", "examples"}) if pin else {"examples": limit}
    if changed := changed_keys({key: actual.get(key) for key in wanted}, wanted):
        return f"its set-up differs from the suite's in {changed}"
    if not pin:
        return ""
    if summary.setup.examples != pin.setup.examples:
        return f"its examples have other {'statements' if pin.setup.by_statement else 'labels'} than the suite's"
    strategies = {name: summary.strategies[name] for name in suite.strategies}
    return model_misfit(pin, summary.setup.predictor, strategies, suite.pins_training_rows(summary))


def model_misfit(
    pin: Pin, predictor: dict[str, Any], strategies: Mapping[str, dict[str, Any]], any_rows: bool = False
) -> str:
    """Say how the predictor's identity or a strategy's departs from the pin, or return "" if none does.

    With `any_rows`, they may have been trained and calibrated on other rows. Pinned rows may be in no other copy.
    """
    models = {"predictor": (predictor, pin.setup.predictor)}
    models |= {f"strategy {name}": (identity, pin.strategies.get(name, {})) for name, identity in strategies.items()}
    for role, (used, pinned) in models.items():
        if changed := changed_keys(
            *(_comparable(one, bool(pinned.get("trained")), any_rows) for one in (used, pinned))
        ):
            return f"its {role} differs from the suite's in {changed}"
    return ""


def _comparable(identity: dict[str, Any], is_trained: bool, any_rows: bool) -> dict[str, Any]:
    """Drop a trained model's weights from its identity, because two machines never train identical weights."""
    comparable = {key: value for key, value in identity.items() if not (is_trained and key == "weights")}
    for key in ("trained", "calibration") if any_rows else ():
        if isinstance(comparable.get(key), dict):
            comparable[key] = comparable[key] | {"examples": None}
    return comparable


def require_fit(suite: Suite, result: Result, path: Path) -> None:
    run = suite.run_of(summary := result.summary)
    if run and (pin := suite.pin_of(summary)):
        versions = {name: identity.get("version", 1) for name, identity in summary.strategies.items()}
        if pin.outdated and pin.changes_to(summary.setup.versions, versions):
            raise UserError(f"{path} can't be entered. {why_outdated(suite, {run.name: pin})}")
    if problem := misfit(suite, result):
        raise UserError(
            f"{path} is not of the suite '{suite.suite}': {problem}. Run it with 'cfbench evaluate --suite', and give "
            "the same --suite here."
        )
    if run and (name := suite.pin_name_of(summary)) not in suite.pins:
        raise UserError(f"The suite has not pinned {name} yet. Submit its first result by 'cfbench submit --pin'.")


def cost_misfit(suite: Suite, summary: Summary) -> str:
    """Say why an entry is too costly for a review or too cheap for the small sample, or return "" if it is neither."""
    if not (run := suite.run_of(summary)) or run.lists(summary.method):
        return ""
    whole, small = suite.limit_of(run), suite.limit_of(run, size=suite.slow_limit)
    name, passes = f"{summary.method} on {run.name}", summary.passes or 0
    if summary.n < whole and passes <= FAST_PASSES:
        return (
            f"{name} has only the small sample, which is for methods that cost more than {FAST_PASSES} passes. "
            "Run it without --limit."
        )
    if not (most := run.most_passes or suite.most_passes) or passes * summary.n <= most * whole:
        return ""
    fits_small = passes * small <= most * whole
    return (
        f"{name} costs {passes:,.0f} passes, and the suite allows {most * whole / summary.n:,.0f} on {summary.n} "
        f"examples. {f'Run its small sample, with --limit {small}' if fits_small else 'Enter it with cheaper options'}."
    )


def require_fitting_cost(suite: Suite, summary: Summary) -> None:
    if problem := cost_misfit(suite, summary):
        raise UserError(problem)


def one_sample_each(suite: Suite, results: Sequence[AnyResult]) -> list[AnyResult]:
    """Keep one sample for each method and run: the whole one, unless its cost is over the limit."""
    by_merit = sorted((one.summary for one in results), key=lambda one: (not cost_misfit(suite, one), one.n))
    sizes = {(one.method, run_name(one)): one.n for one in by_merit}
    return [one for one in results if one.summary.n == sizes[one.summary.method, run_name(one.summary)]]


def is_other_sample(first: Summary, second: Summary) -> bool:
    """Whether these are one method's results on the whole and the small sample of one run."""
    is_same_entry = (first.method, run_name(first)) == (second.method, run_name(second))
    return is_same_entry and first.n != second.n and first.setup.model == second.setup.model


def why_outdated(suite: Suite, pins: Mapping[str, Pin]) -> str:
    """Explain that these runs were pinned before a change to what they compute."""
    changes = " and ".join(dict.fromkeys(change for pin in pins.values() for change in pin.outdated))
    return (
        f"cfbench has changed {changes} since the suite '{suite.suite}' pinned {', '.join(pins)}. New results don't "
        "share a ranking with the board's where that matters, and can't be submitted until the suite's maintainer "
        "has computed and pinned it again."
    )


def kind_of(error: str) -> str:
    """Return only the exception's name, because its message may quote a text or a path."""
    return match[1] if (match := re.match(r"([A-Za-z]*(?:Error|Exception))(:|$)", error)) else "failed"


def require_pinned_labels(result: Result, path: Path) -> None:
    numbers = {label: number for number, label in enumerate(result.summary.setup.labels)}

    def position(record: Record) -> int | None:
        if record.choice:
            return record.choice.gold
        return None if record.gold is None or record.answer else numbers.get(record.gold, -1)

    if labels_digest((record.id, position(record)) for record in result.records) != result.summary.setup.examples:
        raise UserError(f"{path} has other gold labels than the suite's. Run it with 'cfbench evaluate --suite'.")


def remove_texts(record: Record) -> None:
    """Remove all of the data set's text from the record, with its options and answers."""
    record.fields = record.prompt = None
    record.target, record.foil, record.gold = record.textless
    record.error = record.error and kind_of(record.error)
    if record.answer:
        record.answer = record.answer.model_copy(update={"gold": None})
    for step in record.steps():
        step.fields = None


def require_no_texts(suite: Suite, result: Result, path: Path) -> None:
    for record in () if suite.keeps_texts else result.records:
        if (
            (record.error and record.error != kind_of(record.error))
            or record.fields
            or record.prompt
            or (record.target, record.foil, record.gold) != record.textless
            or (record.answer and record.answer.gold)
            or any(step.fields for step in record.steps())
        ):
            raise UserError(f"{path} holds the data set's texts. Put it on the board with 'cfbench submit'.")


def require_anchors(suite: Suite, results: Sequence[Result]) -> None:
    """Refuse results on trained weights, or with another calibration, unless the ANCHORS were run with the same."""
    for board in make_boards(results):
        summary = board.summaries[0]
        pin = suite.pins.get(run.name) if (run := suite.run_of(summary)) else None
        is_own = summary.setup.predictor.get("trained") or (pin and pin.setup.model != summary.setup.model)
        for ranking in board.rankings:
            is_trained = is_own or ranking.identity.get("trained")
            if is_trained and (lacking := [name for name in ANCHORS if name not in ranking.results]):
                raise UserError(
                    f"On {board.task}, {', '.join(ranking.results)} ran under {ranking.strategy} with weights that "
                    f"{' and '.join(lacking)} didn't. Run and submit those too, from the same cache."
                )


def require_agreement(results: Sequence[Result]) -> None:
    """Refuse two results that get other margins on the same example, unedited or with the very same units replaced.

    Rounding on another processor can change a few of an editor's words, so a small share may differ.
    """
    for ranking in (ranking for board in make_boards(results) for ranking in board.rankings):
        before, after = (defaultdict[Any, list[tuple[str, float]]](list) for _ in range(2))
        for method, result in ranking.results.items():
            for record in result.records:
                before[record.id].append((method, record.margin))
                for level, steps in record.strategies[ranking.strategy].by_level().items():
                    if (margin := steps[0].margin) is not None:
                        after[record.id, level, frozenset(steps[0].selected)].append((method, margin))
        task, by_drop = ranking.largest.summary.task, ranking.score.is_drop
        for first, second, count, shared in _differing(before.values(), by_drop):
            if count > EXCUSED_EDITS:
                raise UserError(
                    f"On {task}, {first} and {second} claim other margins for {count} of {shared} unedited texts. "
                    "Run the newer one again."
                )
        for first, second, count, shared in _differing(after.values(), by_drop):
            if count > EXCUSED_EDITS + DIFFERING_SHARE * shared:
                raise UserError(
                    f"On {task} under {ranking.strategy}, {first} and {second} replace the same units in {shared} "
                    f"edits, and claim other margins for {count} of them. Run the newer one again."
                )


def _differing(texts: Iterable[list[tuple[str, float]]], by_drop: bool) -> Iterator[tuple[str, str, int, int]]:
    """Yield each pair of methods with its numbers of differing and of shared margins, most differences first.

    `texts` has, for each text, the methods that claim a margin for it and those margins.
    """
    shared, differing = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for (first, own), (second, other) in (pair for claims in texts for pair in combinations(claims, 2)):
        shared[first, second] += 1
        tolerance = DROP_TOLERANCE * (1 + abs(own)) if by_drop else MARGIN_TOLERANCE
        differing[first, second] += abs(own - other) > tolerance
    return ((*pair, count, shared[pair]) for pair, count in differing.most_common())


def require_untouched(board: Path, base: Path) -> list[Path]:
    """Check that every file of the `base` board is unchanged in `board`, and return the new files."""
    current, earlier = (
        {path.relative_to(root) for path in root.rglob("[!.]*") if path.is_file()} for root in (board, base)
    )
    for name in sorted(earlier):
        if name not in current or (board / name).read_bytes() != (base / name).read_bytes():
            raise UserError(
                f"{board / name} was {'changed' if name in current else 'removed'}, and a submission may only add. "
                "Restore it; a new version of a method needs a new name."
            )
    for name in current - earlier:
        if not name.name.endswith((".json", ".samples.jsonl.gz")) or len(name.parts) != 4:
            raise UserError(f"{board / name} is not a file that 'cfbench submit' writes. Remove it.")
    return sorted(board / name for name in current - earlier)


def check_suites(paths: Sequence[Path], name: str) -> Checked:
    """Audit the results under the paths, check them against the named suite, and return them by suite.

    With the name "all", every result must be a submitted one, and is checked against the suite that it names.
    """
    suites = {} if name == ALL_SUITES else {(named := load_suite(name)).suite: named}
    groups: defaultdict[str, dict[Path, Result]] = defaultdict(dict)
    for path in summary_files(paths):
        result = audited(path)
        submission = result.summary.submission
        if name == ALL_SUITES and not submission:
            raise UserError(f"{path} names no suite. Put it on the board with 'cfbench submit'.")
        if submission and submission.suite not in suites:
            if name != ALL_SUITES:
                continue
            suites[submission.suite] = load_suite(submission.suite)
        suite = suites[submission.suite if submission else next(iter(suites))]
        require_fit(suite, result, path)
        require_fitting_cost(suite, result.summary)
        require_pinned_labels(result, path)
        if submission:
            if submission.version != suite.version:
                raise UserError(
                    f"{path} is of version {submission.version} of its suite, not {suite.version}. Run it again."
                )
            if submission.metric != suite.metric:
                raise UserError(f"{path} says that its suite is ranked by {submission.metric}. Submit it again.")
            if path.resolve().parts[-4:] != (expected := suite.path_of(result.summary)).parts:
                raise UserError(f"{path} holds {result.summary.method}, and so belongs at {expected}. Move it there.")
            if result.summary.setup != suite.setup_on_board(result.summary):
                raise UserError(f"{path} gives its set-up another id than the suite does. Submit it again.")
            require_no_texts(suite, result, path)
        for other, earlier in groups[suite.suite].items() if submission else ():
            if is_other_sample(result.summary, earlier.summary):
                raise UserError(f"{path} and {other} are one method on two samples of a run. Remove the newer one.")
        groups[suite.suite][path] = result
    if not groups:
        raise UserError(f"None of these results is of the suite '{name}'. Give --suite {ALL_SUITES}.")
    for suite_name, results in groups.items():
        require_anchors(suites[suite_name], list(results.values()))
        require_agreement(list(results.values()))
    return [(suites[suite_name], results) for suite_name, results in groups.items()]


def mark_of(result: Result) -> str:
    """Return the key that marks a result as repeated. It includes the outcomes, so a changed result loses its mark."""
    summary = result.summary
    outcomes_of = result.drops if summary.submission and summary.submission.metric == "drop" else result.levels
    outcomes = digest({strategy: outcomes_of(strategy).round(6).tolist() for strategy in summary.results})
    return f"{summary.task} {summary.setup.id_on(summary.task)} {summary.method} {outcomes}"


def read_marks(folders: Sequence[Path]) -> dict[str, int]:
    marks: dict[str, int] = {}
    for path in (folder / MARKS_FILE for folder in folders if (folder / MARKS_FILE).is_file()):
        try:
            marks |= {str(key): int(count) for key, count in json.loads(path.read_bytes()).items()}
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"Can't read {path} ({brief(error)}). Restore it from git.") from error
    return marks


def add_marks(folder: Path, marks: Marks) -> None:
    rewrite(
        folder / MARKS_FILE, lambda _: json.dumps({**read_marks([folder]), **marks}, indent=1, sort_keys=True) + "\n"
    )
