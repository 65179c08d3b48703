"""The device and dtype of a run, and whether its models fit there."""

import platform
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from cfbench.config.profile import ModelSpec
from cfbench.errors import UserError

GIB = 2**30
# Tokens in one forward pass. A CPU is as fast with few, and small batches share longer prefixes.
BATCH_TOKENS = {"cpu": 768, "mps": 4096, "cuda": 16384}
# Tokens held while writing text. A step feeds one token a row, so it takes many more rows to fill the device.
DECODING_TOKENS = {"cpu": 8192, "mps": 8192, "cuda": 32768}
TRAINING_BYTES = 16  # for a parameter that learns: float32 weight, gradient and Adam's two moments
WORKING_SPACE = 1.15  # activations and buffers


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    batch_size: int | None = None  # rows in a pass; None fills a pass by tokens

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def fits(self, rows: int, tokens: float) -> bool:
        """Whether one pass may take this many rows, which have this many tokens with their padding."""
        return rows <= self.batch_size if self.batch_size else tokens <= BATCH_TOKENS[self.device.type]

    def fits_decoding(self, rows: int, tokens: float) -> bool:
        return rows <= self.batch_size if self.batch_size else tokens <= DECODING_TOKENS[self.device.type]

    def describe(self) -> dict[str, str | int]:
        is_cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if is_cuda else platform.machine()
        return {"device": self.device.type, "name": name, "threads": torch.get_num_threads()}


def choose_hardware(device: str = "auto", dtype: str = "auto", batch_size: int | None = None) -> Hardware:
    present = ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))] if torch.cuda.is_available() else []
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if device == "auto":
        device = present[0]
    elif device not in present:
        raise UserError(f"There is no device '{device}' here. Use --device with one of: {', '.join(present)}.")
    if dtype == "auto":
        # Most CPUs emulate half precision, hundreds of times slower, and float16 overflows in many models.
        native = device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = "bfloat16" if native else "float32"
    return Hardware(torch.device(device), getattr(torch, dtype), batch_size)


def check_memory(hardware: Hardware, predictor: ModelSpec | None, editors: Iterable[ModelSpec]) -> None:
    """Refuse a run whose predictor and largest editor can't be in memory together."""
    largest = max(editors, key=lambda spec: _bytes_needed(spec, hardware), default=None)
    specs = [spec for spec in (predictor, largest) if spec]
    needed, present = sum(_bytes_needed(spec, hardware) for spec in specs), _memory(hardware.device)
    if needed > present:
        raise UserError(
            f"This run needs about {needed / GIB:.0f} GiB for {' and '.join(spec.model for spec in specs)} in "
            f"{hardware.dtype_name}, and this machine's {hardware.device.type} has {present / GIB:.0f} GiB. "
            "Nothing was downloaded. Use --profile small, fewer editors (--strategy), or a larger GPU."
        )


def _bytes_needed(spec: ModelSpec, hardware: Hardware) -> float:
    parameters = spec.parameters or 0
    if spec.training and not spec.training.lora:
        return parameters * TRAINING_BYTES * WORKING_SPACE
    adapters = 0.0
    if spec.training and spec.training.lora:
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
