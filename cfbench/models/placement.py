"""Putting a model on its device, or its blocks on several."""

from collections.abc import Sequence
from typing import Any

import torch

from cfbench.core.console import warn
from cfbench.core.errors import UserError
from cfbench.models.hardware import Hardware
from cfbench.models.heads import blocks
from cfbench.models.onednn import prefers_onednn, use_onednn

WEIGHTS_SHARE = 0.75  # of a card's free memory; the rest is for passes, and for the stage's other model


def for_inference(model: Any, hardware: Hardware, packs: bool = False) -> Any:
    for layer in model.modules():
        for name, part in layer.named_children():
            if type(part).__name__ == "NewGELUActivation":  # GPT-2's: the same function, in one kernel and not eight
                setattr(layer, name, torch.nn.GELU("tanh"))
    if prefers_onednn(hardware.device, hardware.dtype):
        use_onednn(model, packs)
    return place(model.requires_grad_(False).eval(), hardware)


def place(model: Any, hardware: Hardware, may_offload: bool = True) -> Any:
    """Under a device map only the blocks move. Embeddings and output layer stay where inputs and answers are."""
    if not hardware.device_map:
        return model.to(hardware.device)
    from accelerate import dispatch_model

    own = blocks(model)
    if not own:
        raise UserError(f"{model.name_or_path} has no list of blocks to spread over cards. Leave out --device-map.")
    sizes = [_bytes(block) for block in own]
    torch.cuda.empty_cache()  # or what earlier passes left with torch would count as taken
    room = [WEIGHTS_SHARE * torch.cuda.mem_get_info(card)[0] for card in range(torch.cuda.device_count())]
    room[0] -= _bytes(model) - sum(sizes)
    devices = spread(sizes, room)
    if "cpu" in devices:
        if not may_offload:
            raise UserError(f"{model.name_or_path} can't be trained on these cards. Use more cards, or LoRA.")
        warn(
            f"{devices.count('cpu')} of {len(own)} blocks fit on no card, and are copied there for every pass. "
            "Gradient methods need them all at once, and may fail."
        )
    names = {id(part): name for name, part in model.named_modules()}
    device_map = {names[id(block)]: device for block, device in zip(own, devices, strict=True)}
    # Accelerate adds no hooks for a map with one device, and needs every other part named.
    return dispatch_model(model, _rest_on_first(model, "", device_map) | device_map, main_device=0)


def spread(sizes: Sequence[int], room: Sequence[float]) -> list[int | str]:
    """A card for each block in order, filling all cards alike. Blocks that fit on none stay on the CPU."""
    room = [max(0.0, free) for free in room]
    share = min(1.0, (sum(sizes) + len(room) * max(sizes)) / max(1.0, sum(room)))
    devices: list[int | str] = []
    card, used = 0, 0
    for size in sizes:
        while card < len(room) and used + size > share * room[card]:
            card, used = card + 1, 0
        devices.append(card if card < len(room) else "cpu")
        used += size
    return devices


def _rest_on_first(part: Any, name: str, mapped: dict[str, Any]) -> dict[str, Any]:
    prefix = f"{name}." if name else ""
    if name in mapped:
        return {}
    if not any(other.startswith(prefix) for other in mapped):
        return {name: 0}
    rest = {prefix + own: 0 for own, _ in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]}
    for child_name, child in part.named_children():
        rest |= _rest_on_first(child, prefix + child_name, mapped)
    return rest


def _bytes(part: Any) -> int:
    return sum(weights.nbytes for weights in part.parameters())
