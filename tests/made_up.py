"""Results with chosen outcomes, for tests that need no model."""

from cfbench.results.metrics import summary_figures
from cfbench.results.schema import Cost, Record, Result, Search, Setup, Summary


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
    labels = ["no", "yes"]
    summary = Summary(
        task="task",
        method=method,
        **summary_figures(rows, labels),
        excluded={},
        cost=Cost(forward_tokens=0, backward_tokens=0, seconds=0),
        setup=Setup(
            **{"task_version": "1", "examples": "e", "unit": "token", "seed": 0, "method_seed": 0} | setup,
            labels=labels,
            predictor=predictor,
        ),
        method_identity={"source": source},
        strategies={strategy: identity or {"kind": strategy}},
        config={},
        environment={},
    )
    return Result(summary, rows)
