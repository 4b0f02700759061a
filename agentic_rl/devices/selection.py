"""Choosing the kind of device."""

import torch

from agentic_rl.devices.cpu import Cpu
from agentic_rl.devices.cuda import Cuda
from agentic_rl.devices.device import Device
from agentic_rl.devices.npu.device import Npu
from agentic_rl.errors import UserError

# The NPU comes first, as torch_npu can make it answer to the name cuda.
DEVICES: dict[str, Device] = {device.kind: device for device in (Npu(), Cuda(), Cpu())}


def local_device(wanted: str) -> Device:
    """Returns this machine's device. `wanted` is a kind, or auto."""
    if wanted == "auto":
        return next(device for device in DEVICES.values() if device.count() != 0)
    if (device := DEVICES[wanted]).count() == 0:
        raise UserError(
            f"cluster.device is {wanted}, but torch {torch.__version__} sees no "
            f"{device.ray_resource}; `agentic_rl doctor --device {wanted}` says what is missing"
        )
    return device
