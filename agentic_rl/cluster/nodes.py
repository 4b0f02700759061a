"""Booking a layout's devices on Ray's nodes, and seating actors at them."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ray._private.state import available_resources_per_node

from agentic_rl.cluster.actor import Actor, Seat
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.node_actor import Node, NodeActor
from agentic_rl.cluster.reaper import marks
from agentic_rl.cluster.variables import INTERFACE_VARIABLES
from agentic_rl.core.errors import UserError
from agentic_rl.devices.device import Device, Environment

_BOOKING_TIMEOUT_S = 300
_RELEASE_TIMEOUT_S = 60
# What an agent prints reaches the console through a file of Ray's, which would grow without end.
_BOUNDED_OUTPUT = {"RAY_ROTATION_MAX_BYTES": str(2**25), "RAY_ROTATION_BACKUP_COUNT": "1"}


def ray_amount(device: Device, count: int) -> dict[str, Any]:
    """As `ray.init` and an actor's options spell it."""
    key = {"CPU": "num_cpus", "GPU": "num_gpus"}.get(device.ray_resource)
    return {key: count} if key else {"resources": {device.ray_resource: count}}


def free_devices(device: Device) -> dict[str, int]:
    """By node id, in the order in which a layout numbers them: the emptiest nodes first."""
    available = available_resources_per_node()
    free = {node: int(has.get(device.ray_resource, 0)) for node, has in available.items()}
    return {node: free[node] for node in sorted(free, key=lambda n: (-free[n], n)) if free[node]}


@dataclass(frozen=True)
class Booking:
    """The devices stay booked while this exists. A run's other actors book nothing, as several
    of them share a device, and one sampler may span the devices of several ranks."""

    layout: Layout
    holders: dict[str, Actor]  # by node id
    places: list[tuple[Node, int]]  # for each device: its node, and its number there

    @classmethod
    async def make(cls, layout: Layout, shared: dict[str, Path]) -> "Booking":
        resource, counts = layout.device.ray_resource, await _share_out(layout)
        holders = {
            node: Actor.launch(
                "node", NodeActor, Seat(node, {}), **ray_amount(layout.device, count)
            )
            for node, count in counts.items()
        }
        ours = version("agentic_rl")
        calls = (holder.call("describe", resource, shared, ours) for holder in holders.values())
        try:
            nodes = await asyncio.wait_for(asyncio.gather(*calls), _BOOKING_TIMEOUT_S)
        except asyncio.TimeoutError:
            raise UserError(f"another job has taken the cluster's {resource}s") from None
        return cls(layout, holders, [(node, n) for node in nodes for n in range(counts[node.id])])

    def seat(self, devices: Sequence[int], busy: Sequence[int], *, trains: bool = False) -> Seat:
        """For a process on `devices`. The `busy` ones compute at the same time, and share cores."""
        node = self.places[devices[0]][0]
        if self.places[devices[-1]][0] is not node:
            raise UserError("another job has taken devices, so a sampler no longer fits one node")
        numbers = [self.places[device][1] for device in devices]
        ids = [node.accelerator_ids[n] for n in numbers] if node.accelerator_ids else []
        threads = max(1, node.cores // sum(self.places[device][0] is node for device in busy))
        own = self.layout.device.environment(ids, trains=trains)
        environment = _on_any_device(node, threads, trains=trains) | own
        unset = {k: v for k, v in environment.defaults.items() if k not in node.own_variables}
        return Seat(node.id, unset | environment.required | marks(node.folder))

    def worker_seat(self, worker: int) -> Seat:
        nodes = [node for node, number in self.places if number == 0]
        node = nodes[worker % len(nodes)]
        return Seat(node.id, _BOUNDED_OUTPUT | marks(node.folder))


def _on_any_device(node: Node, threads: int, *, trains: bool) -> Environment:
    required = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}  # Ray allows 1
    if trains:
        # Megatron compiles its small functions, which costs more than it saves on short runs.
        required["TORCHDYNAMO_DISABLE"] = "1"
    # Collectives go where Ray's own traffic does.
    interfaces = dict.fromkeys(INTERFACE_VARIABLES, node.interface) if node.interface else {}
    return Environment(required, interfaces)


async def _share_out(layout: Layout) -> dict[str, int]:
    """How many devices to book on each node."""
    for _ in range(_RELEASE_TIMEOUT_S):  # after a restart, our own last booking may still stand
        if sum(free_devices(layout.device).values()) >= layout.devices:
            break
        await asyncio.sleep(1)
    counts, missing = {}, layout.devices
    for node, free in free_devices(layout.device).items():
        if missing:
            counts[node] = min(free, missing)
            missing -= counts[node]
    if missing:
        raise UserError(f"the run needs {layout.devices} devices, and {missing} are no longer free")
    return counts
