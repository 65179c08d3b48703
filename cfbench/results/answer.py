"""The answer to "which explainer should I use?", in words, and the statistics behind it."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from cfbench.config.specs import BY_COMMAS, IN_PLACE_OF_A_TASK
from cfbench.results.boards import Board, Ranking, deciding_ranking
from cfbench.results.comparisons import AllPairs, Comparison, Losses
from cfbench.results.schema import BASELINE, Finding, Summary, with_interval
from cfbench.results.scores import TOO_LONG, margin_name, near_chance
from cfbench.results.statistics import ALPHA, NORMAL, POWER, difference_estimate, examples_needed

TOO_LITTLE = "Not enough evidence."
UNCOUNTED_SECONDS = 0.002  # per example; a slower method that used no tokens must be calling a model directly
FEWEST_IN_A_GROUP = 5  # a smaller group of examples gets no interval
EQUIVALENCE_SHARE = 0.1  # a method is nearly as good as the best if it loses at most this share of the gain over random
SMALL_EFFECT = 0.2  # in standard deviations. Sample sizes are planned for no smaller gain
NEGLIGIBLE_EFFECT = 0.1  # more examples are not suggested once every gain is known to be below it
FEWEST_TO_GIVE_UP = 30  # examples on which that is judged
LEAST_GROWTH = 3  # of the sample. A smaller step would mostly repeat what has just failed


class Recommendation(NamedTuple):
    method: str | None
    best: str | None  # by its mean, among the methods that beat the references or else among all
    reference: str  # `random` or the best blind baseline: the one that no method beats, if there is one
    distances: dict[str, float]  # for each method that beats the references: how far it may be behind the true best
    tolerance: float  # the distance up to which a method counts as nearly as good
    examples_needed: int | None  # to beat `reference`, if no method does


@dataclass(frozen=True)
class Answer:
    """Which method to use, with the reasons and cautions as sentences."""

    method: str | None  # None if there is not enough evidence, or if a check of the set-up fails
    best: str | None  # the method with the best score, other than a blind baseline
    tied: list[str]  # the methods that beat the baseline and are not significantly worse than the best, cheapest first
    examples_needed: int | None  # to beat the baseline and the blind baselines, if no method does yet
    strategy: str
    headline: str
    reasons: str
    cautions: list[str]
    distance: float | None = None  # how far `method` may be behind the true best, with 95% confidence
    command: str | None = None  # these two apply `method` to the user's own data
    python: str | None = None

    def __str__(self) -> str:
        sentences = " ".join([self.headline, self.reasons, *self.cautions])
        return "\n\n".join(filter(None, [sentences, self.command, self.python]))


def answer(board: Board) -> Answer:
    """Recommend a method from the board's deciding ranking, or explain why none can be recommended."""
    ranking = deciding_ranking(board)
    blind = [entry.method for entry in ranking.entries if entry.summary.is_blind]
    gains = {one.method: one.against_baseline for one in ranking.entries if one.against_baseline}
    gains = {method: gain for method, gain in gains.items() if method not in blind}
    if not gains:
        other = "method that is not a blind baseline" if ranking.best_blind else "other method"
        reasons = f"A recommendation needs {BASELINE} and at least one {other} in the same run."
        return Answer(None, None, [], None, ranking.title, TOO_LITTLE, reasons, list(_cautions(ranking, None)))
    costs, best = _costs(ranking), next(iter(gains))
    found, worse = recommend(ranking.tests, blind, costs), ranking.tests.wins[best]
    tied = sorted((one for one, gain in gains.items() if gain.is_better and one not in worse), key=costs.__getitem__)

    failure = ranking.failures[0].advice if ranking.failures else ""
    if failure or not (method := found.method):
        headline = "No winner: a check failed." if failure else TOO_LITTLE
        needed, cautions = None if failure else found.examples_needed, list(_cautions(ranking, None))
        cautions += _notices(ranking, [] if failure else [best])
        return Answer(None, best, tied, needed, ranking.title, headline, failure or _too_few(ranking, found), cautions)
    reasons = f"{_against_baseline(ranking, method)} {_against_rivals(ranking, found, tied, costs)}"
    cautions, code = list(_cautions(ranking, method)), usage(ranking.results[method].summary)
    alternatives = [best, *(other for other in tied if costs[other] < costs[method])]  # which the reasons name
    cautions += _notices(ranking, [other for other in alternatives if other != method])
    distance = found.distances[method]
    return Answer(method, best, tied, None, ranking.title, f"Use {method}.", reasons, cautions, distance, *code)


def _notices(ranking: Ranking, methods: list[str]) -> list[str]:
    notices = {method: ranking.results[method].summary.about.notice for method in methods}
    return [f"{method}: {notice}" for method, notice in notices.items() if notice]


def _against_rivals(ranking: Ranking, found: Recommendation, tied: list[str], costs: dict[str, float]) -> str:
    """Say how the recommended method compares with the blind baseline, with the best method and with cheaper ones."""
    assert found.method and found.best
    method, amount, sentences = found.method, ranking.score.amount, []
    if blind := ranking.best_blind:
        sentences.append(f"It also beats {blind} ({_mean(ranking, blind, method)}), which never asks the model.")
    if sum(not ranking.is_reference(name) for name in ranking.results) == 1:
        return " ".join([*sentences, "No other method was compared with it."])
    bound = f"With 95% confidence, no method in this run is better by more than {amount(found.distances[method])}."
    if method != found.best:
        sentences.append(
            f"It costs less than {found.best}, which has the best score ({_mean(ranking, found.best, method)}), and is "
            f"shown to be nearly as good: within {EQUIVALENCE_SHARE:.0%} of that method's gain. {bound}"
        )
    else:
        sentences.append(bound if found.distances[method] else "It is significantly better than every other method.")
    if cheaper := [other for other in tied if costs[other] < costs[method]]:
        sentences.append(f"Cheaper, and perhaps as good, but not shown to be: {', '.join(cheaper)}.")
    return " ".join(sentences)


def _against_baseline(ranking: Ranking, method: str) -> str:
    own, baseline = _mean(ranking, method, BASELINE), _mean(ranking, BASELINE, method)
    if ranking.score.is_drop:
        decision = ranking.largest.summary.setup.decision
        lowered = f"the {'answer' if decision == 'answer' else 'model'}'s {margin_name(ranking.largest.summary.setup)}"
        return (
            f"Under {ranking.title}, replacing its top units lowers {lowered} by {own} on average, where "
            f"{BASELINE} lowers it by {baseline}."
        )
    replaced = own if ranking.score.top_k else f"{own} of the units"
    return (
        f"Under {ranking.title}, replacing {replaced} flips a prediction on average, where {BASELINE} needs {baseline}."
    )


def _too_few(ranking: Ranking, found: Recommendation) -> str:
    """Explain that no method beats a reference, and how many examples might change that."""
    assert found.best
    reference, needed = found.reference, found.examples_needed
    n = ranking.shared(found.best, reference)
    rival = reference if reference == BASELINE else f"{reference}, which never asks the model,"
    outcome = (
        f"On {n} examples under {ranking.title}, no method beats {rival} significantly. The best is {found.best}, "
        f"with a gain of {ranking.score.amount(ranking.mean_gain(found.best, reference))}."
    )
    if needed is None:
        return f"{outcome} More examples are unlikely to change that. Try other methods, or another strategy."
    enough = f"About {needed:,} examples should show a gain, unless it is tiny or absent"
    available = ranking.largest.summary.config.get("available")
    if available is None or needed <= available:
        return f"{outcome} {enough}: try --limit {needed}."
    rest = f" To use all of those, give --limit {available}." if available > ranking.largest.summary.n else ""
    return f"{outcome} {enough}. The table needs more rows for that, since only {available:,} can be evaluated.{rest}"


def _mean(ranking: Ranking, method: str, other: str) -> str:
    """Write the method's score on the examples that it shares with the other."""
    return ranking.score.text(ranking.shared_score(method, other))


def _costs(ranking: Ranking) -> dict[str, float]:
    """Return each method's cost in tokens per example, which, unlike seconds, are the same on any machine.

    A method that takes time but reports no tokens is charged for its seconds at the other methods' median rate.
    """
    costs = {method: result.summary.cost for method, result in ranking.results.items()}
    rate = median(
        [cost.tokens / cost.seconds for cost in costs.values() if cost and cost.tokens and cost.seconds] or [1]
    )
    tokens: dict[str, float] = {}
    for method, cost in costs.items():
        n = ranking.results[method].summary.n
        if cost is None:
            tokens[method] = math.inf
        elif not cost.tokens and cost.seconds > UNCOUNTED_SECONDS * n:
            tokens[method] = rate * cost.seconds / n
        else:
            tokens[method] = cost.tokens / n
    return tokens


def _cautions(ranking: Ranking, method: str | None) -> Iterator[str]:
    """Yield a sentence for each reason to doubt the recommendation."""
    first = ranking.largest
    has_labels = first.summary.setup.decision == "label"
    if near_chance(first.records):
        yield f"The model's accuracy of {first.summary.accuracy:.0%} can't be told from chance, so it may be guessing."
    if not ranking.is_editor:
        yield (
            f"No editor ran: {ranking.title} gives the model text unlike any that it was trained on, which can "
            "mislead. Add --strategy neutral."
        )
    elif ranking.steers and not any(entry.figures.fitness for entry in ranking.entries):
        yield "The editor's fitness was not checked. Run again without --no-fitness."
    elif ranking.steers and has_labels and "options" in first.summary.config:
        yield "Drop under neutral tells methods apart with far fewer examples. Try --strategy neutral."
    if not ranking.best_blind and ranking.score.is_drop and "options" in first.summary.config:
        yield "No blind baseline ran, so the scores may only reward obvious words. It needs a column of labels."
    if method and (entry := ranking.entry(method)):
        summary = entry.summary
        if entry.is_own_perturbation:
            yield f"{method} itself uses the perturbation that scores it, which favours it."
        if summary.failures:
            yield f"{method} failed on {summary.failures} of {summary.n} examples."
        if summary.about.notice:
            better = (one.method for one in ranking.entries if one.against_baseline and one.against_baseline.is_better)
            unrestricted = [name for name in better if not (_notices(ranking, [name]) or ranking.is_reference(name))]
            instead = (
                f" The best without such a limit is {unrestricted[0]} ({_mean(ranking, unrestricted[0], method)})."
                if unrestricted
                else ""
            )
            yield f"{method}: {summary.about.notice}{instead}"
    if (summary := first.summary).truncated:
        yield f"{summary.truncated} of {summary.n} texts were cut to {summary.setup.predictor['truncated_to']} tokens."
    too_long = sum(count for reason, count in summary.excluded.items() if reason.startswith(TOO_LONG))
    if too_long and not has_labels:
        yield f"Left out as {TOO_LONG}: {too_long:,} of the texts. To cut such texts instead, give --max-tokens."


def breakdown(board: Board) -> Iterator[Finding]:
    """Yield every method's score in each group of examples: by any predicted class, by length and by correctness.

    The groups are small, so no significance test is run.
    """
    ranking = deciding_ranking(board)
    records, losses = ranking.examples, ranking.losses
    lengths = np.array([len(record.units) for record in records])
    thirds = np.searchsorted(np.unique(np.quantile(lengths, [1 / 3, 2 / 3], method="lower")), lengths)
    outcomes = np.array([record.is_right for record in records])
    groups = [
        ("class", label, np.array([record.target == label for record in records]))
        for label in board.summaries[0].setup.labels
    ]
    groups += [("length", _range(lengths[thirds == third]), thirds == third) for third in np.unique(thirds)]
    groups += [("prediction", name, outcomes == is_right) for name, is_right in (("right", True), ("wrong", False))]
    for by, group, members in groups:
        for entry in ranking.entries:
            if not (own := members & ~np.isnan(losses[entry.method])).any():
                continue
            gains = (losses[BASELINE] - losses[entry.method])[own] if entry.against_baseline else np.empty(0)
            gains = gains[~np.isnan(gains)]
            levels = ranking.levels[entry.method][own]
            levels = levels[~np.isnan(levels)]  # a given answer may be unable to flip
            yield {
                "by": by,
                "group": group,
                "examples": int(own.sum()),
                "method": entry.method,
                "mask_percent": float(levels.mean()) if len(levels) else None,
                **with_interval("gain", difference_estimate(gains) if len(gains) >= FEWEST_IN_A_GROUP else None),
                "drop": -float(losses[entry.method][own].mean()) if ranking.score.is_drop else None,
                **ranking.score.columns,
            }


def _range(lengths: np.ndarray) -> str:
    return f"{lengths.min()}–{lengths.max()} units" if lengths.min() < lengths.max() else f"{lengths[0]} units"


# The statistics: which method, how far it may be from the best, and how many examples it takes


def recommend(tests: AllPairs, blind: Sequence[str], costs: Mapping[str, float]) -> Recommendation:
    """Recommend the best method that beats `random` and the `blind` baselines, or a cheaper one that is nearly as good.

    The tests must hold `random` and at least one other method that is not blind.
    """
    methods = [method for method in tests.order if method != BASELINE and method not in blind]
    best_blind = next((method for method in tests.order if method in blind), None)
    gains = {one: {method: tests.pair(method, one) for method in methods} for one in (BASELINE, best_blind) if one}
    winners = [method for method in methods if all(own[method].is_better for own in gains.values())]
    if not winners:
        beats_random = any(gain.is_better for gain in gains[BASELINE].values())
        reference = best_blind if best_blind and beats_random else BASELINE
        needed = [_examples_to_beat(list(own.values())) for own in gains.values()]
        return Recommendation(
            None, methods[0], reference, {}, 0.0, None if None in needed else max(filter(None, needed))
        )
    gain = float(gains[BASELINE][best := winners[0]].differences.mean())
    distances = {method: distance_bound(tests.losses, method, methods, gain) for method in winners}
    tolerance = EQUIVALENCE_SHARE * gain
    equivalent = [method for method in winners if method == best or distances[method] <= tolerance]
    return Recommendation(min(equivalent, key=costs.__getitem__), best, BASELINE, distances, tolerance, None)


def distance_bound(losses: Losses, method: str, methods: Sequence[str], gain: float) -> float:
    """Return an upper 95% bound on how far the method's true mean is behind that of the true best of `methods`.

    It is the largest one-sided paired t bound against any rival. Whichever rival is truly best, each other method could
    have been chosen, so the bounds have Bonferroni's correction for those. A few examples can agree by chance, so each
    variance also counts one unseen example on which the two differ by `gain`.
    """
    from scipy.special import stdtrit

    bounds = [0.0]
    for other in set(methods) - {method}:
        behind = (losses[method] - losses[other])[~np.isnan(losses[method] - losses[other])]
        if (n := len(behind)) < 2:
            return math.inf
        variance = (float(((behind - behind.mean()) ** 2).sum()) + gain**2) / (n - 1)
        bounds.append(float(behind.mean() + stdtrit(n - 1, 1 - ALPHA / (len(methods) - 1)) * math.sqrt(variance / n)))
    return max(bounds)


def _examples_to_beat(gains: Sequence[Comparison]) -> int | None:
    """Return a sample size at which some method is likely to beat this reference, or None if none seems able to.

    A gain that was observed on few examples is too uncertain to plan with, so this takes its lower 80% bound, as in the
    safeguard power of Perugini, Gallucci and Costantini 2014.
    """
    effect, n = max((_effect(gain.differences), len(gain.differences)) for gain in gains)
    if any(gain.is_better for gain in gains):
        return LEAST_GROWTH * n
    error = math.sqrt(1 / n + effect**2 / (2 * n))
    if n >= FEWEST_TO_GIVE_UP and effect + NORMAL.inv_cdf(1 - ALPHA) * error < NEGLIGIBLE_EFFECT:
        return None
    assumed = max(SMALL_EFFECT, effect - NORMAL.inv_cdf(POWER) * error)
    return max(LEAST_GROWTH * n, examples_needed(assumed, 1.0, gains[0].tests) or 0)


def _effect(differences: np.ndarray) -> float:
    """Return the mean in standard deviations. Without any variance, a gain counts as one of them."""
    spread = float(differences.std(ddof=1)) if len(differences) > 1 else 0.0
    return float(differences.mean() / spread if spread else np.sign(differences.sum()))


# The command and the Python lines that apply a method to the model and the data that it was evaluated on

OUTPUT = "explained.html"
# The options that an `Explainer` takes only together with the table, and those that make it need the table.
ABOUT_THE_TABLE = {"data", "text_columns", "label_column", "header", "sheet", "encoding", "label_map", "label_format"}
ABOUT_THE_TABLE |= {"train_share", "query_column", "choice_columns", "answer_column"}
ABOUT_THE_TABLE |= {"messages_column", "passages_column", "question_column", "statements"}
NEEDING_THE_TABLE = {"prompt", "calibrate", "num_fewshot"}
KEYWORDS = {"text_columns": "text_column", "include_paths": "include_path"}
OPTIONS = IN_PLACE_OF_A_TASK | {"include_paths": "--include-path"}


class Usage(NamedTuple):
    command: str | None  # None if the model, the data or the method exists only in Python
    python: str | None


def usage(summary: Summary) -> Usage:
    """Both are None unless the method ran on the user's own data, and can be run again."""
    if "options" not in summary.config or summary.cost is None:
        return Usage(None, None)
    options: dict[str, Any] = summary.config["options"] | {"method": summary.method, "unit": summary.setup.unit}
    in_memory = options.pop("in_memory", [])
    return Usage(None if in_memory else _command(options), _python(options, in_memory, summary))


def _command(options: dict[str, Any]) -> str:
    words = [word for name, value in options.items() for word in _as_words(name, value)]
    return shlex.join(["cfbench", "explain", *words, "--output", OUTPUT])


def _as_words(name: str, value: Any) -> Iterator[str]:
    option = OPTIONS.get(name, f"--{name.replace('_', '-')}")
    if isinstance(value, bool):
        yield option if value or name == "header" else f"--no-{option.removeprefix('--')}"
        return
    if isinstance(value, dict):
        value = [f"{key}={json.dumps(one, ensure_ascii=False)}" for key, one in value.items()]
    values = value if isinstance(value, list) else [value]
    for one in [",".join(values)] if name in BY_COMMAS else values:
        yield from (option, str(one))


def _python(options: dict[str, Any], in_memory: list[str], summary: Summary) -> str:
    task = summary.config["task"]
    learns = {"donors", "lexicon", "fitted_on"} & summary.method_identity.keys()
    needs_table = bool(learns or (NEEDING_THE_TABLE & options.keys() and not summary.setup.by_statement))
    keywords = {name: value for name, value in options.items() if needs_table or name not in ABOUT_THE_TABLE}
    if summary.setup.labels and not needs_table:  # which may have come from the table
        keywords["labels"] = summary.setup.labels
    code = {KEYWORDS.get(name, name): _literal(value) for name, value in keywords.items()}
    code |= {name: summary.method if name == "method" else name for name in in_memory if name != "data" or needs_table}
    first = [code.pop("model")] if "model" in code else []
    arguments = ", ".join([*first, *(f"{name}={value}" for name, value in code.items())])
    if summary.setup.by_statement:
        is_chat = (task.get("log") or {}).get("messages")
        call = "messages" if is_chat else "question=question, passages=passages, answer=answer"
        return f"import cfbench\nexplainer = cfbench.Explainer({arguments})\ncited = explainer.cite({call})"

    has_own_query = "query" in task.get("fixed_fields", {}) and "query" not in options and "prompt" not in options
    fields = len(task["fields"]) + len(task.get("fixed_fields", {})) - bool("query" in options or has_own_query)
    given = ["texts", *["query=queries"] * has_own_query, *["choices=options"] * (summary.setup.decision == "choice")]
    given += ["answers=answers"] * ("answer_column" in options)
    comment = f"  # each is a tuple of {fields} texts" if fields > 1 else ""
    call = f"explanations = explainer({', '.join(given)}){comment}"
    return f"import cfbench\nexplainer = cfbench.Explainer({arguments})\n{call}"


def _literal(value: Any) -> str:
    return repr(value) if isinstance(value, bool | dict) else json.dumps(value, ensure_ascii=False)
