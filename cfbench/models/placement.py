"""Moving a model to its device, or spreading its blocks over several GPUs (--device-map)."""

from collections.abc import Sequence
from typing import Any

import torch

from cfbench.core.console import warn
from cfbench.core.errors import UserError
from cfbench.models.hardware import Hardware
from cfbench.models.heads import blocks
from cfbench.models.onednn import prefers_onednn, use_onednn

WEIGHTS_SHARE = 0.75  # of a GPU's free memory; the rest is left for activations and the stage's other model


def for_inference(model: Any, hardware: Hardware, packs: bool = False) -> Any:
    """Freeze the model, switch it to faster equivalent layers, and place it. For `packs`, see `use_onednn`."""
    for layer in model.modules():
        for name, child in layer.named_children():
            if type(child).__name__ == "NewGELUActivation":  # GPT-2's GELU; torch's needs one kernel instead of eight
                setattr(layer, name, torch.nn.GELU("tanh"))
    if prefers_onednn(hardware.device, hardware.dtype):
        use_onednn(model, packs)
    return place(model.requires_grad_(False).eval(), hardware)


def place(model: Any, hardware: Hardware, may_offload: bool = True) -> Any:
    """Move the model to the device, or spread its blocks over all GPUs if there is a device map.

    The embeddings and the output layer stay on the first GPU, with the inputs and outputs. Blocks that fit on no GPU
    stay on the CPU, unless `may_offload` is False, which makes that an error.
    """
    if not hardware.device_map:
        return model.to(hardware.device)
    from accelerate import dispatch_model

    model_blocks = blocks(model)
    if not model_blocks:
        raise UserError(f"{model.name_or_path} has no list of blocks to spread over GPUs. Leave out --device-map.")
    sizes = [_bytes(block) for block in model_blocks]
    torch.cuda.empty_cache()  # otherwise memory that torch has cached would count as used
    free_bytes = [WEIGHTS_SHARE * torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())]
    free_bytes[0] -= _bytes(model) - sum(sizes)
    devices = spread(sizes, free_bytes)
    if "cpu" in devices:
        if not may_offload:
            raise UserError(f"{model.name_or_path} can't be trained on these GPUs. Use more GPUs, or LoRA.")
        warn(
            f"{devices.count('cpu')} of {len(model_blocks)} blocks don't fit on any GPU, and are copied to one for "
            "every pass. Gradient methods need all blocks at once, and may fail."
        )
    names = {id(module): name for name, module in model.named_modules()}
    device_map = {names[id(block)]: device for block, device in zip(model_blocks, devices, strict=True)}
    # Accelerate needs the map to cover every module. It adds no hooks if the map names only one device.
    return dispatch_model(model, _rest_on_first(model, "", device_map) | device_map, main_device=0)


def spread(sizes: Sequence[int], room: Sequence[float]) -> list[int | str]:
    """Assign a GPU to each block, in order, filling about the same fraction of each GPU's `room` (in bytes).

    Blocks that fit on no GPU get "cpu".
    """
    room = [max(0.0, free) for free in room]
    share = min(1.0, (sum(sizes) + len(room) * max(sizes)) / max(1.0, sum(room)))
    devices: list[int | str] = []
    gpu, used = 0, 0
    for size in sizes:
        while gpu < len(room) and used + size > share * room[gpu]:
            gpu, used = gpu + 1, 0
        devices.append(gpu if gpu < len(room) else "cpu")
        used += size
    return devices


def _rest_on_first(module: Any, name: str, mapped: dict[str, Any]) -> dict[str, Any]:
    """Return the device map entries that put everything outside the `mapped` modules on the first GPU."""
    prefix = f"{name}." if name else ""
    if name in mapped:
        return {}
    if not any(other.startswith(prefix) for other in mapped):
        return {name: 0}
    rest = {
        prefix + tensor_name: 0
        for tensor_name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    }
    for child_name, child in module.named_children():
        rest |= _rest_on_first(child, prefix + child_name, mapped)
    return rest


def _bytes(module: Any) -> int:
    return sum(weights.nbytes for weights in module.parameters())
