"""The pipeline: from a task's examples to each method's results.

`run_pipeline` is the whole story, and the functions below it are its stages. Each stage runs over all examples before
the next begins, so that only one stage's models are in memory. No stage touches a model: it asks the run, which
answers from the cache or has the work done (see runner.py).
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from cfbench.core.console import note, progress, warn
from cfbench.core.errors import UserError
from cfbench.core.limits import chunked
from cfbench.core.text import Example, example_id
from cfbench.data.examples import Split, describe_exclusions
from cfbench.data.planting import planted_spans, without
from cfbench.measures.lds import packed
from cfbench.predictors.interface import EMPTY_ANSWER, UNLISTED
from cfbench.predictors.predictions import Prediction
from cfbench.results.schema import ERASE, RULE_CASES, RULE_THRESHOLD, Deletions, Result, RuleCheck
from cfbench.results.scores import beats_chance, macro_f1, near_chance, quality
from cfbench.run import greedy
from cfbench.run.driver import HOW_TO_GET_ANSWERS, Sample, announce, explain, require_predictions
from cfbench.run.recording import SearchStore, lds_selections, make_result, write_results
from cfbench.run.records import prediction_record
from cfbench.run.runner import Advance, Run
from cfbench.run.search import Attributions, Outcome, Selection, plan_trials, search_flips

MOST_UNSCORED = 0.02  # of a method's edits through a chat API


def run_pipeline(
    run: Run,
    output: Path | None = None,
    examples: Sequence[Example] = (),
    sizes: Iterable[int] = (),
    show_first: Callable[[list[Result], list[str]], None] | None = None,
) -> list[Result]:
    """Evaluate the plan's methods, and return a result for each. With an `output` folder they are written there too.

    `examples` take the place of the task's sample. `sizes` are the growing sample sizes of a time budget; each round
    finds the work of the round before in the cache. If an editor must be trained, `show_first` is called before that
    with the results under the first strategies, and their names.
    """
    split = Split(list(examples), Counter()) if examples else run.test_split
    rule: RuleCheck | None = None
    announce(run)

    def check(sample: Sample) -> None:
        nonlocal rule
        require_predictions(sample)
        rule = None if examples else check_predictions(run, sample, split)
        _warn_of_single_units(sample, run.plan.settings.unit)

    def results() -> list[Result]:
        excluded = split.excluded + sample.excluded
        available = None if examples else split.usable - sample.excluded.total()
        made = (
            make_result(run, one, predictions, attributions[one.label], searches, excluded, rule, available)
            for one in run.plan.methods
        )
        made = (one if examples else _with_enough_scores(one) for one in made)
        return write_results(made, output) if output and run.is_leader else list(made)

    with SearchStore() as searches:
        for size in sizes or [run.plan.limit]:
            run = run.narrowed(limit=size)
            searches.clear()

            predictions, _, attributions = sample = explain(run, split.examples, size, check)
            warn_of_failures(sample)

            # Editors take longest to train, so they wait until there is a ranking that needs none of them.
            groups = run.plan.strategy_groups
            if show_first and has_early_ranking(run):
                first, *groups = groups
                search(run, predictions, attributions, searches, [first])
                so_far = results()
                run.processes.from_leader(partial(show_first, so_far, first))
            search(run, predictions, attributions, searches, groups)
            if run.plan.settings.lds:
                searches.deletions = delete_at_random(run, predictions)

        return results()


def _with_enough_scores(result: Result) -> Result:
    """A chat API stops listing a label after the strongest edits. Counted as no drop, those reverse a ranking."""
    summary = result.summary
    shares = [one.unscored_steps / max(1, one.steps) for one in summary.results.values()]
    shares.append(sum(UNLISTED in (record.error or "") for record in result.records) / summary.n)
    if summary.setup.predictor.get("api") == "chat" and max(shares) > MOST_UNSCORED:
        raise UserError(
            f"{summary.method} can't be ranked: for {max(shares):.0%} of its edits or examples, the chat API lists no "
            "value for a label or refuses the text. Rank by the answer that the model writes, with --generate, or "
            "use a server that scores any text."
        )
    return result


def has_early_ranking(run: Run) -> bool:
    """Tell whether the first group of strategies can be ranked before an editor of another must be trained."""
    waits = [any(map(run.models.needs_training, group)) for group in run.plan.strategy_groups]
    return any(waits) and not waits[0]


def check_predictions(run: Run, sample: Sample, split: Split) -> RuleCheck | None:
    """Report the predictor's accuracy and, on a planted task, whether it follows the rule."""
    task = run.plan.task
    if sample.excluded:
        note(f"Left out: {describe_exclusions(sample.excluded)}")
    if sample.excluded[EMPTY_ANSWER] > len(sample.predictions):
        warn(f"Most answers are empty. {HOW_TO_GET_ANSWERS}")
    if cut := sum(one.is_truncated for one in sample.predictions):
        note(f"Cut to fit the model's window: {cut} of {len(sample.predictions)} examples")
    report_quality(sample.predictions, task.labels)
    return check_rule(task.shortcut, split.examples, run) if task.shortcut else None


def _warn_of_single_units(sample: Sample, unit: str) -> None:
    count = len(sample.predictions)
    if (single := sum(len(one.encoded.units) == 1 for one in sample.predictions)) > count / 2:
        warn(
            f"{single} of {count} texts are a single {unit}, on which all methods score the same. "
            "Use a smaller --unit, or longer texts."
        )


def warn_of_failures(sample: Sample) -> None:
    for label, by_example in sample.attributions.items():
        if errors := [one.error for one in by_example.values() if one.error]:
            warn(f"{label} failed on {len(errors)} of {len(by_example)} examples, first with: {errors[0]}")


def search(
    run: Run,
    predictions: Sequence[Prediction],
    attributions: Attributions,
    store: SearchStore | None = None,
    groups: Sequence[list[str]] | None = None,
) -> SearchStore:
    """Replace each method's top units under each strategy, level by level, and record what the predictor says."""
    plan, store = run.plan, store or SearchStore()
    for strategies in plan.strategy_groups if groups is None else groups:
        run.models.train_missing(strategies)
        with progress(f"Searching with {', '.join(strategies)}") as advance:
            for part in run.in_parts(predictions, len(plan.methods) * len(strategies)):
                trials = plan_trials(plan, part, attributions, strategies, predictions, run.models.has_likelihoods)
                after_level = partial(_scaled, advance, len(part) / len(predictions) / len(plan.levels.values))
                store.add(trials, search_flips(trials, partial(run.outcomes, advance=after_level)))
        for strategy in strategies:
            # The time so far may include that of methods which have stopped, or of an earlier round's LDS masks.
            is_mixed = plan.settings.until_settled or (plan.settings.lds and strategy == ERASE)
            if (seconds := run.seconds_spent(strategy)) and not is_mixed:
                store.step_seconds[strategy] = seconds / store.steps[strategy]
            for kind in greedy.greedy_searches(plan, strategy):
                _search_greedily(run, predictions, kind, strategy, store)
    return store


def _search_greedily(run: Run, predictions: Sequence[Prediction], kind: str, strategy: str, store: SearchStore) -> None:
    """Run a search that asks the predictor which units to take. It is the same for all methods."""
    expected = sum(greedy.expected_tries(run.plan, kind, strategy, len(one.encoded.units)) for one in predictions)
    with progress(f"Searching for the {kind} under {strategy}") as advance:

        def outcomes(selections: Sequence[Selection]) -> list[Outcome | None]:
            return run.outcomes(selections, partial(_scaled, advance, len(selections) / max(expected, 1)))

        for part in chunked(predictions, lambda one: len(one.encoded.units) ** 2, run.job_tokens // 4):
            answers = greedy.run_searches(run.plan, kind, strategy, part, outcomes)
            for prediction, answer in zip(part, answers, strict=True):
                store.greedy[kind, strategy, prediction.example.id] = answer


def delete_at_random(run: Run, predictions: Sequence[Prediction]) -> dict[str, Deletions]:
    """Score each example under the masks of the linear datamodeling score, which are the same for all methods."""
    settings, deletions = run.plan.settings, {}
    with progress("Deleting random units for the LDS") as advance:
        for part in run.in_parts(predictions, settings.lds):
            wanted = {one.example.id: lds_selections(one, settings.seed, settings.lds) for one in part}
            selections = [selection for own in wanted.values() for selection in own]
            outcomes = iter(run.outcomes(selections, partial(_scaled, advance, len(part) / len(predictions))))
            for id_, own in wanted.items():
                margins = [outcome.margin if outcome else None for outcome in islice(outcomes, len(own))]
                deletions[id_] = Deletions(masks=packed(np.array([one.keep for one in own])), margins=margins)
    return deletions


def _scaled(advance: Advance, factor: float, share: float) -> None:
    advance(factor * share)


# The predictor's accuracy on the sample, and whether it follows a planted rule

LOPSIDED_SHARE = 0.9
FEWEST_TO_MATCH = 20
LABELS_SHOWN = 12
GUESSING = "Explanations of a guessing model say little; try more examples, another prompt or another model."


def report_quality(predictions: Sequence[Prediction], labels: Sequence[str]) -> None:
    """Say how good the predictions are, and warn of doubtful ones. Choices and answers have no `labels`."""
    if not labels:
        _report_choices_or_answers(predictions)
        return
    pairs = [(one.example.label, one.target) for one in predictions if one.example.label is not None]
    gold, predicted = Counter(label for label, _ in pairs), Counter(one.target for one in predictions)
    shown = sorted(sorted(range(len(labels)), key=lambda i: -predicted[i])[:LABELS_SHOWN])
    balance = ", ".join(f"{labels[i]} {predicted[i]}" + f" (gold {gold[i]})" * bool(pairs) for i in shown)
    balance += ", …" * (len(labels) > LABELS_SHOWN)
    if not pairs:
        note(f"No labels, so no accuracy. Predicted: {balance}.")
    else:
        accuracy = sum(label == target for label, target in pairs) / len(pairs)
        f1 = macro_f1(*zip(*pairs, strict=True))
        note(f"Accuracy {accuracy:.1%} on {len(pairs)} examples, macro F1 {f1:.2f}. Predicted: {balance}.")
        if doubt := _in_another_order(pairs, labels, accuracy) or _near_chance(pairs, accuracy):
            warn(doubt)
            return
    if len(predictions) > 1 and max(predicted.values()) > LOPSIDED_SHARE * len(predictions):
        warn("The predictor gives nearly every example the same label, so flips test one direction only.")


def _report_choices_or_answers(predictions: Sequence[Prediction]) -> None:
    if predictions[0].encoded.statement:
        answers = {example_id(one.example.id) for one in predictions}
        note(f"The {len(answers):,} answers have {len(predictions):,} statements. Each answer counts as one example.")
        return
    records = list(map(prediction_record, predictions))
    found, graded = quality(records), sum(record.is_right is not None for record in records)
    if not graded and found.greedy_share is None:
        note("No right answers were given, so the predictor's own quality is unknown.")
        return
    note(f"On {graded or len(records)} examples: {found}.")
    if near_chance(records):
        warn(
            f"The predictor is near chance: on {graded} examples, {found.accuracy:.0%} can't be told from picking an "
            f"option at random ({found.chance:.0%}). {GUESSING}"
        )
    if undefined := sum(not record.can_flip for record in records):
        note(f"The model would not write {undefined} of the answers by itself. They have a drop, but can't flip.")


def best_matching(pairs: Sequence[tuple[int, int]], labels: int) -> tuple[list[int], float] | None:
    """For each label in the data, the output that goes with it, and their agreement. None where that is unclear."""
    from scipy.optimize import linear_sum_assignment

    counts = np.zeros((labels, labels))
    np.add.at(counts, tuple(zip(*pairs, strict=True)), 1)
    own, outputs = linear_sum_assignment(counts, maximize=True)
    agreed, totals = counts[own, outputs], counts.sum(1)
    is_clear = len(pairs) >= FEWEST_TO_MATCH and (2 * agreed > totals)[totals > 0].all()
    return (outputs.tolist(), agreed.sum() / len(pairs)) if is_clear else None


def _in_another_order(pairs: Sequence[tuple[int, int]], labels: Sequence[str], accuracy: float) -> str:
    if accuracy > 0.6 or not (found := best_matching(pairs, len(labels))) or found[1] < accuracy + 0.3:
        return ""
    swaps = ", ".join(f"{labels[own]} as {labels[output]}" for own, output in enumerate(found[0]) if own != output)
    return (
        f"The data's labels seem to be in another order than the model's: reading {swaps} would give {found[1]:.0%}. "
        "Correct that with --label-map, or in the task file."
    )


def _near_chance(pairs: Sequence[tuple[int, int]], accuracy: float) -> str:
    if beats_chance(pairs):
        return ""
    n = len(pairs)
    majority = max(Counter(label for label, _ in pairs).values()) / n
    return (
        f"The predictor is near chance: on {n} examples, {accuracy:.0%} can't be told from always answering the "
        f"commonest label ({majority:.0%}). {GUESSING}"
    )


def check_rule(rule: str, examples: Sequence[Example], run: Run) -> RuleCheck:
    """On test texts, which no model was trained on."""
    cases = [one for one in run.predictions(examples[:RULE_CASES]) if isinstance(one, Prediction)]
    followed = 100 * sum(one.target == one.example.label for one in cases) / len(cases)
    check = RuleCheck(rule=rule, cases=len(cases), followed=followed, lone_ignored=_lone_ignored(cases, run))
    note(f"The predictor follows the planted rule on {followed:.1f}% of {len(cases)} held-out texts.")
    if followed < RULE_THRESHOLD:
        warn(
            f"That is below {RULE_THRESHOLD}%, so the planted words are not known to be the important ones. "
            "Train it for more steps, in a profile of your own."
        )
    return check


def _lone_ignored(cases: list[Prediction], run: Run) -> float | None:
    """How often one word of a pair leaves the text's own prediction alone. Otherwise it would be a rule by itself."""
    variants = []
    for i, content in enumerate(one.example.content for one in cases):
        if len(spans := planted_spans(content.texts)) > 1:
            variants += [Example(content.with_texts(without(content.texts, gone))) for gone in ([spans[i % 2]], spans)]
    targets = [one.target if isinstance(one, Prediction) else None for one in run.predictions(variants)]
    same = [lone == plain for lone, plain in zip(targets[::2], targets[1::2], strict=True)]
    return 100 * sum(same) / len(same) if same else None
