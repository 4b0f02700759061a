"""What a trainer's ranks tell each other, so that the driver need not talk to them all."""

import torch
import torch.distributed as dist

from agentic_rl.devices.device import Device


def on_any_rank(flag: bool, device: Device) -> bool:
    """It is also a barrier."""
    count = torch.tensor(float(flag)).to(device.torch_device)
    dist.all_reduce(count)
    return bool(count.item())
