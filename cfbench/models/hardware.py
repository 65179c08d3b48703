"""The device and dtype of a run, and whether its models fit there."""

import os
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from cfbench.config.profile import ModelSpec
from cfbench.core.errors import UserError
from cfbench.models.batching import BatchLimit

GIB = 2**30
# Tokens in one pass. A CPU is at its fastest with few; a backward pass keeps every layer's activations. Decoding
# counts the tokens that are held: a step adds few to each text, so it takes many texts to fill the device.
PASS_TOKENS = {
    "forward": {"cpu": 768, "mps": 4096, "cuda": 16384},
    "backward": {"cpu": 768, "mps": 2048, "cuda": 8192},
    "decoding": {"cpu": 8192, "mps": 8192, "cuda": 65536},
}
TRAINING_BYTES = 16  # for a parameter that learns: float32 weight, gradient and Adam's two moments
WORKING_SPACE = 1.15  # activations and buffers


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    batch_size: int | None = None  # rows in a pass; None fills a pass by tokens
    device_map: bool = False  # whether a model's blocks are spread over all cards

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def budget(self, kind: str) -> BatchLimit:
        return BatchLimit(PASS_TOKENS[kind][self.device.type], self.batch_size)

    def describe(self) -> dict[str, str | int]:
        is_cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if is_cuda else platform.machine()
        return {"device": self.device.type, "name": name, "threads": torch.get_num_threads()}


def choose_hardware(
    device: str = "auto", dtype: str = "auto", batch_size: int | None = None, device_map: str | None = None
) -> Hardware:
    present = ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))] if torch.cuda.is_available() else []
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if device == "auto":
        device = present[0]
    elif device not in present:
        raise UserError(f"There is no device '{device}' here. Use --device with one of: {', '.join(present)}.")
    if device_map and (device != "cuda" or int(os.environ.get("LOCAL_WORLD_SIZE") or 1) > 1):
        raise UserError(
            "--device-map spreads a model over all of a machine's CUDA cards, so it needs --device cuda "
            "and one process on each machine. Otherwise leave it out."
        )
    if device == "cuda":  # under a launcher, each process of a machine takes its own card
        device = f"cuda:{int(os.environ.get('LOCAL_RANK') or 0) % torch.cuda.device_count()}"
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
        # cuDNN's attention builds a plan for every new shape, and here nearly every pass has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if dtype == "auto":
        # Most CPUs emulate half precision, hundreds of times slower, and float16 overflows in many models.
        native = device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = "bfloat16" if native else "float32"
    return Hardware(torch.device(device), getattr(torch, dtype), batch_size, bool(device_map))


def check_memory(
    hardware: Hardware, predictor: ModelSpec | None, editors: Iterable[ModelSpec], generators: Iterable[ModelSpec] = ()
) -> None:
    """Refuse a run with a stage that can't fit: a model in training, or the predictor with its company."""
    own, editors, generators = [predictor] if predictor else [], list(editors), list(generators)
    stages = [(_training_bytes(spec, hardware), [spec]) for spec in (*own, *editors, *generators) if spec.training]
    present = _memory(hardware.device)
    if hardware.device_map:  # outside training, what fits on no card waits on the CPU
        present = sum(_memory(torch.device("cuda", card)) for card in range(torch.cuda.device_count()))
    else:
        together = [[*own, *generators], *([*own, editor] for editor in editors)]
        a_parameter = hardware.dtype.itemsize * WORKING_SPACE
        stages += [(a_parameter * sum(spec.parameters or 0 for spec in specs), specs) for specs in together]
    needed, specs = max(stages, key=lambda stage: stage[0], default=(0, []))
    if needed > present:
        raise UserError(
            f"This run needs about {needed / GIB:.0f} GiB for {' and '.join(spec.model for spec in specs)} in "
            f"{hardware.dtype_name}, and this machine's {hardware.device.type} has {present / GIB:.0f} GiB. "
            "Nothing was downloaded. Use --profile small, fewer editors (--strategy), a larger GPU, "
            "or several with --device-map auto."
        )


def _training_bytes(spec: ModelSpec, hardware: Hardware) -> float:
    parameters = spec.parameters or 0
    if not (spec.training and spec.training.lora):
        return parameters * TRAINING_BYTES * WORKING_SPACE
    # A block of width d has about 12 d² weights and 17 d adapter weights a rank; d is near (parameters / 0.15)^⅓.
    adapters = 17 / 12 * spec.training.lora.rank * parameters ** (2 / 3) * 0.15 ** (1 / 3)
    return (parameters * hardware.dtype.itemsize + adapters * TRAINING_BYTES) * WORKING_SPACE


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.is_file() and (limit := container_limit.read_text().strip()).isdecimal():
        return min(total, int(limit))
    return total
