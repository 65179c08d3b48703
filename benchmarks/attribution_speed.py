"""Time attribution methods on a task's sample, without the flip search.

python benchmarks/attribution_speed.py --task demo --method erasure,kernelshap --limit 5
"""

from typing import Any

import click

from cfbench.cli import options
from cfbench.data.examples import in_seeded_order, load_split
from cfbench.models.allocator import reuse_freed_memory
from cfbench.plan import Settings, make_plan


@click.command(help=__doc__)
@options.task
@click.option("--limit", default=5, show_default=True)
@options.search
def main(task_name: str, **chosen: Any) -> None:
    reuse_freed_memory()
    from cfbench.attribution.running import attribute
    from cfbench.pipeline import Run

    chosen["strategies"] = ["erase"]  # so that no editor counts toward the memory check
    settings = Settings(**chosen)
    task = options.one_task(task_name, settings)
    run = Run(make_plan(task, settings))
    run.predict(in_seeded_order(load_split(task, task.test_split, settings.data_dir).examples, settings.seed))
    computed: list[int] = []
    layer = run.predictor.model.get_input_embeddings()
    # A pass has ids of shape (rows, tokens); a mere look-up of embeddings has one dimension.
    layer.register_forward_pre_hook(lambda _, given: computed.append(given[0].numel() * (given[0].ndim == 2)))
    for method in run.plan.methods:
        computed.clear()
        _, cost = attribute(method, run.predictor, run.predictions, settings.seed)
        click.echo(
            f"{method.label}: {cost.seconds / len(run.predictions):.2f} s an example; "
            f"{cost.forward_tokens:,} tokens asked for, {sum(computed):,} computed with padding"
        )


if __name__ == "__main__":
    main()
