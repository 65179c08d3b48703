"""python -m benchmarks.products"""

import copy
import time
from typing import Any

import click
import torch

from benchmarks.showing import print_table
from cfbench.cli.main import reuse_freed_memory
from cfbench.config.profile import load_profile
from cfbench.models.loading import load_model
from cfbench.models.onednn import use_onednn

ROWS, LENGTH = 10, 75  # a full pass of short reviews


@click.command()
@click.option("--repeats", default=7, show_default=True, help="Passes, taken in turns. The median counts.")
def main(repeats: int) -> None:
    """A forward pass of the small profile's models, with torch's own linear layers and with oneDNN's."""
    reuse_freed_memory()
    profile, rows = load_profile("small"), []
    writers = [(spec.model, spec.family) for spec in profile.editors.values()]
    for name, family in dict.fromkeys([(profile.predictor.model, "causal"), *writers]):
        plain = load_model(name, family, torch.float32).base_model.eval()
        use_onednn(changed := copy.deepcopy(plain))
        # As in a run, each pass has a shape that oneDNN has not met.
        passes = [torch.randint(1000, (ROWS, LENGTH + i)) for i in range(repeats)]
        own, onednn = torch.tensor([[_seconds(one, ids) for one in (plain, changed)] for ids in passes]).median(0)[0]
        rows.append([name, f"{own:.2f}", f"{onednn:.2f}", f"{own / onednn:.2f}"])
    print_table("A forward pass", ["model", "torch, s", "oneDNN, s", "times as fast"], rows)


@torch.no_grad()
def _seconds(model: Any, ids: torch.Tensor) -> float:
    started = time.perf_counter()
    model(input_ids=ids)
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
