"""What a trainer's ranks tell each other, so that the driver need not talk to them all."""

from typing import TypeVar, cast

import torch
import torch.distributed as dist

from agentic_rl.devices.device import Device

_Value = TypeVar("_Value")


def from_first_rank(value: _Value | None, device: Device) -> _Value:
    box = [value]
    if dist.get_world_size() > 1:
        dist.broadcast_object_list(box, src=0, device=device.torch_device)
    return cast(_Value, box[0])


def on_any_rank(flag: bool, device: Device) -> bool:
    """It is also a barrier."""
    count = torch.tensor(float(flag)).to(device.torch_device)
    dist.all_reduce(count)
    return bool(count.item())
