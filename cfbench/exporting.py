"""A plan's sample as rows for another tool. Like a method, that tool never sees the gold labels."""

from collections.abc import Iterator
from typing import Any

from cfbench.data.examples import load_sample
from cfbench.estimates.announcing import announce
from cfbench.execution.starting import started
from cfbench.plan import Plan


def exported_rows(plan: Plan) -> Iterator[dict[str, Any]]:
    with started([plan]) as runs:
        for run in runs:
            examples = load_sample(plan.task, plan.settings.seed, plan.limit, plan.settings.data_dir).examples
            announce(run, examples)
            run.predict(examples)
            run.attribute()
            for example, encoded, target, foil, _ in run.predictions:
                row: dict[str, Any] = {
                    "id": example.id,
                    "fields": encoded.fields,
                    "prompt": encoded.prompt,
                    "target": plan.task.labels[target],
                    "foil": plan.task.labels[foil],
                    "units": [{"field": unit.field, "start": unit.start, "end": unit.end} for unit in encoded.units],
                }
                for method in plan.methods:
                    attribution = run.attributions[example.id, method.label]
                    row |= {"scores": attribution.scores, "error": attribution.error}
                yield row
