"""What a trainer's ranks do without the driver: clipping, agreeing on a failure, and exporting."""

from collections import deque
from pathlib import Path

import torch
import torch.distributed as dist

from agentic_rl.devices.device import Device
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.weights.export import with_rest_of, write_policy_files
from agentic_rl.weights.hf_folder import write_weights, writing_weights
from agentic_rl.weights.transports import NamedTensors

MOMENTS = ("exp_avg", "exp_avg_sq")


def on_any_rank(flag: bool, device: Device) -> bool:
    """Whether the flag is set on any rank. It is also a barrier."""
    count = torch.tensor(float(flag)).to(device.torch_device)
    dist.all_reduce(count)
    return bool(count.item())


def write_export(
    tensors: NamedTensors, source: Path, folder: Path, settings: TrainerSettings
) -> None:
    """Writes the model folder `source` with these weights, on the first rank."""
    gathering = iter(tensors)
    try:
        if dist.get_rank() == 0:
            write_weights(with_rest_of(source, gathering), folder)
            with writing_weights(folder):
                write_policy_files(source, folder, settings.dtype, settings.template)
    finally:  # the ranks stay in step even if the disk fills, so that they can still save
        deque(gathering, maxlen=0)


def clipping_factor(norm: float, most: float | None) -> float:
    return most / (norm + 1e-6) if most and norm > most else 1.0
