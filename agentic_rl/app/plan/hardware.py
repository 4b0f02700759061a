"""The cluster to size a job for: the one that the flags describe, or else this machine."""

import argparse
import math
from dataclasses import dataclass

from agentic_rl.cluster.layout import AvailableDevices
from agentic_rl.config.schema import Config
from agentic_rl.devices.selection import DEVICES, local_device

GIB = 2**30
_ASSUMED_DEVICES, _ASSUMED_GIB = 8, 64


@dataclass(frozen=True)
class Hardware:
    available: AvailableDevices
    device_bytes: int
    is_here: bool

    @property
    def is_one_memory(self) -> bool:
        """Whether all the devices are processes on one CPU, which share `device_bytes`."""
        return self.available.free is None

    @property
    def node_size(self) -> int:
        return max(self.available.free or (1,))


def find_hardware(config: Config, flags: argparse.Namespace) -> Hardware:
    """It prints what it assumes about devices that are elsewhere."""
    cluster, is_described = (
        config.cluster,
        flags.nodes or flags.devices_per_node or flags.device_gib,
    )
    device = DEVICES.get(cluster.device) or local_device("auto")
    if is_described and cluster.device == "auto" and not device.is_accelerator:
        device = DEVICES["npu"]
    here = device.count()
    if not is_described and (here is None or (here and not cluster.address)):
        return Hardware(
            AvailableDevices(device, (here,) if here else None), device.memory_bytes(), True
        )
    size = flags.devices_per_node or here or _ASSUMED_DEVICES
    count = size * (flags.nodes or 1)
    if not flags.nodes and cluster.devices != "auto":
        count = cluster.devices
        size = size if flags.devices_per_node or cluster.address else count
    nodes = tuple(min(size, left) for left in range(count, 0, -size))
    gib = flags.device_gib or (device.memory_bytes() / GIB if here else _ASSUMED_GIB)
    print(f"Assuming {count} {device.ray_resource}(s) of {gib:.4g} GiB, on {len(nodes)} node(s).")
    return Hardware(AvailableDevices(device, nodes), math.floor(gib * GIB), False)
