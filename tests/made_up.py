"""Results with chosen outcomes, for tests that need no model."""

from cfbench.results.schema import ORACLE, Cost, GradedAnswer, Record, Result, Search, Setup, Step, Summary, Trajectory
from cfbench.results.scores import summary_figures


def records(flips, strategy="erase"):
    return [
        Record(
            id=str(i),
            gold="yes" if i else "no",
            target="yes",
            foil="no",
            margin=1,
            units=[],
            scores=[],
            strategies={strategy: Search(flipped_at=flip)},
        )
        for i, flip in enumerate(flips)
    ]


def result(method, flips, strategy="erase", identity=None, name="model", weights="1", source="a", **setup):
    rows = records(flips, strategy)
    predictor = {"name": name, "weights": weights, "dtype": "float32"}
    usual = {"task_version": "1", "labels": ["no", "yes"], "examples": "e", "unit": "token"}
    full_setup = Setup(**usual | {"seed": 0, "method_seed": 0} | setup, predictor=predictor)
    summary = Summary(
        task="task",
        method=method,
        **summary_figures(rows, full_setup),
        excluded={},
        cost=Cost(forward_tokens=0, backward_tokens=0, seconds=0),
        setup=full_setup,
        method_identity={"source": source},
        strategies={strategy: identity or {"kind": strategy}},
        config={},
        environment={},
    )
    return Result(summary, rows)


def with_margins(method, margins, levels=(1, 2), top_k=True, metric="drop", blind=False, **options):
    """A result from each example's margins after the edits. A level's entry is a number, or a list for several edits.

    The margin before is 1. An example without margins is one on which the method failed.
    """
    made = result(method, [None] * len(margins), levels=levels, top_k=top_k, **options)
    for record, own in zip(made.records, margins, strict=True):
        record.scores = [] if own else None
        (search,) = record.strategies.values()
        for level, after in zip(levels, own, strict=False):
            edits = after if isinstance(after, list) else [after]
            search.add(*(Step(percent=level, selected=[], margin=margin) for margin in edits))
    changes = summary_figures(made.records, made.summary.setup)
    made.summary = made.summary.model_copy(update=changes | {"metric": metric})
    made.summary.about = made.summary.about.model_copy(update={"blind": blind})
    return made


def with_answers(method, margins, greedy, levels=(1, 2), **options):
    """A result on given answers, whose log-probability is -1 before the edits and `margins` after them.

    A greedy answer is lost below -2.
    """
    made = with_margins(method, margins, levels, **options)
    for record, is_greedy in zip(made.records, greedy, strict=True):
        record.answer = GradedAnswer(digest="0" * 16, greedy=is_greedy)
        record.gold, record.foil, record.margin = None, "", -1
        for strategy, search in record.strategies.items():
            record.strategies[strategy] = replayed = Search()
            for step in search.steps:
                step.answer_lost = is_greedy and step.margin < -2
                replayed.add(step)
    made.summary.setup = made.summary.setup.model_copy(update={"decision": "answer", "labels": []})
    return recomputed(made)


def recomputed(made):
    """The result with the figures that follow from its records, after a test has changed them."""
    made.summary = made.summary.model_copy(update=summary_figures(made.records, made.summary.setup))
    return made


def with_cost(method, drops, passes, notice="", **options):
    made = with_margins(method, [[1 - drop] for drop in drops], levels=(1,), **options)
    made.summary.cost = Cost(forward_tokens=round(100 * passes), backward_tokens=0, seconds=0)
    made.summary.input_tokens, made.summary.about.notice = 100, notice
    return made


def add_oracle(made, drops):
    for record, drop in zip(made.records, drops, strict=True):
        record.strategies["erase"].controls[ORACLE] = Trajectory(steps=[Step(percent=1, selected=[], margin=1 - drop)])
