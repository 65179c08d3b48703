"""Starting plans, in one process or in all that a launcher has started."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cfbench import __version__
from cfbench.core.cache import Cache
from cfbench.core.errors import UserError
from cfbench.core.processes import join_process_group
from cfbench.models.files import trusting
from cfbench.models.hardware import check_memory, choose_hardware
from cfbench.predictors.source import resolve_source
from cfbench.run import cache_keys
from cfbench.run.pipeline import Run
from cfbench.run.plan import Plan
from cfbench.run.worker import Worker


@contextmanager
def started(plans: Sequence[Plan]) -> Iterator[list[Run]]:
    """A run for each plan. Only the leader gets any: the other processes work for it here, and then get none.

    What the machine is too small for is refused before anything is downloaded.
    """
    processes, settings = join_process_group(), plans[0].settings
    hardware = choose_hardware(settings.device, settings.dtype, settings.batch_size, settings.device_map)
    for plan in plans:
        check_memory(hardware, plan.predictor if plan.uses_predictor else None, plan.editors, plan.generators.values())
    processes.require_same(
        cache_keys.arithmetic(hardware.device.type, hardware.dtype_name)
        | {
            "cfbench": __version__,
            "tasks": [plan.task.model_dump(exclude={"dataset_path"}) for plan in plans],
            "methods": [[(one.label, one.identity, one.depends_on) for one in plan.methods] for plan in plans],
            "generators": [plan.generators for plan in plans],
            "batch size": settings.batch_size,
            "seed": [plan.method_seed for plan in plans],
        }
    )
    worker = Worker(plans, hardware, processes)
    with trusting(resolve_source(plan.predictor).model for plan in plans if plan.settings.trust_remote_code):
        if processes.is_leader:
            Cache().ensure_writable()
            yield [Run(plan, worker) for plan in plans]
            processes.dismiss()
        else:
            processes.serve(worker)
            yield []


def check_models(plan: Plan) -> None:
    """Meet now, from their small files, the models that don't suit their job."""
    from cfbench.editors.loading import check_editor
    from cfbench.predictors.loading import check_predictor

    if plan.uses_predictor:
        check_predictor(plan.predictor, source := resolve_source(plan.predictor), plan.task)
        if plan.measures_ood and source.family != "causal":
            raise UserError(
                f"--ood needs a language model's likelihoods, and {source.model} has none here. Leave it out: "
                f"'cfbench detect --task {plan.task.task} --strategy all' measures the same for a classifier."
            )
    for spec in plan.writers.values():
        check_editor(spec)
