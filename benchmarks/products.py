"""python -m benchmarks.products"""

import copy
import time
from typing import Any

import click
import torch

from benchmarks.showing import print_table
from cfbench.config.profile import load_profile
from cfbench.core.memory import reuse_freed_memory
from cfbench.models.loading import load_model
from cfbench.models.onednn import use_onednn

ROWS, LENGTH = 10, 75  # a full pass of short reviews


@click.command()
@click.option("--repeats", default=7, show_default=True, help="Passes, taken in turns. The median counts.")
def main(repeats: int) -> None:
    """Passes of the small profile's models, with torch's own linear layers and with oneDNN's."""
    reuse_freed_memory()
    profile, rows = load_profile("small"), []
    writers = [(spec.model, spec.family) for spec in profile.editors.values()]
    for name, family in dict.fromkeys([(profile.predictor.model, "causal"), *writers]):
        plain = load_model(name, family, torch.float32).base_model.eval().requires_grad_(False)
        use_onednn(changed := copy.deepcopy(plain))
        # As in a run, each pass has a shape that oneDNN has not met.
        passes = [torch.randint(1000, (ROWS, LENGTH + i)) for i in range(repeats)]
        for backward in (False, True):
            seconds = [[_seconds(one, ids, backward) for one in (plain, changed)] for ids in passes]
            own, onednn = torch.tensor(seconds).median(0)[0]
            kind = "forward and backward" if backward else "forward"
            rows.append([name, kind, f"{own:.2f}", f"{onednn:.2f}", f"{own / onednn:.2f}"])
    print_table("One pass", ["model", "pass", "torch, s", "oneDNN, s", "times as fast"], rows)


def _seconds(model: Any, ids: torch.Tensor, backward: bool) -> float:
    started = time.perf_counter()
    with torch.set_grad_enabled(backward):
        hidden = model(inputs_embeds=model.get_input_embeddings()(ids).requires_grad_(backward))[0]
    if backward:
        hidden.backward(torch.ones_like(hidden))
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
