"""Reserving a layout's devices on Ray's nodes, and placing actors on them."""

import asyncio
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count, groupby
from pathlib import Path
from typing import Any

import ray
from ray._private.state import available_resources_per_node

from agentic_rl.cluster.actor import Actor, ActorPlacement
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.node_actor import Node, NodeActor
from agentic_rl.cluster.node_groups import AGENTS, NodeGroups, Offer, RoleLabels
from agentic_rl.cluster.reaper import marks
from agentic_rl.cluster.variables import INTERFACE_VARIABLES
from agentic_rl.cluster.worker_plan import WorkerPlan
from agentic_rl.devices.device import Device, Environment
from agentic_rl.errors import UserError
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.workers import worker_variables

_BOOKING_TIMEOUT_S = 300
_RELEASE_TIMEOUT_S = 60
# What an agent prints reaches the console through a file of Ray's, which would grow without end.
_BOUNDED_OUTPUT = {"RAY_ROTATION_MAX_BYTES": str(2**25), "RAY_ROTATION_BACKUP_COUNT": "1"}


def ray_amount(device: Device, count: int) -> dict[str, Any]:
    """As `ray.init` and an actor's options spell it."""
    key = {"CPU": "num_cpus", "GPU": "num_gpus"}.get(device.ray_resource)
    return {key: count} if key else {"resources": {device.ray_resource: count}}


def offers(device: Device) -> list[Offer]:
    """The living nodes, in the order in which a layout without labels takes them."""
    available = available_resources_per_node()
    found = (
        Offer(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["Labels"],
            int(available.get(node["NodeID"], {}).get(device.ray_resource, 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    )
    return sorted(found, key=lambda node: (-node.free, node.id))


@dataclass(frozen=True)
class ResourcePool:
    """The devices stay booked while this exists. A run's other actors book nothing, as several
    of them share a device, and one sampler may span the devices of several ranks."""

    layout: Layout
    holders: dict[str, Actor]  # by node id; a node that is only for agents has one too
    places: list[tuple[Node, int]]  # for each device: its node, and its number there
    agent_nodes: list[Node]  # empty unless labels name them

    @classmethod
    async def make(
        cls, layout: Layout, shared: dict[str, Path], labels: RoleLabels | None = None
    ) -> "ResourcePool":
        resource = layout.device.ray_resource
        of_devices, for_agents = await _share_out(layout, labels or {})
        counts = Counter(of_devices)
        holders = {
            id: Actor.launch(
                "node", NodeActor, ActorPlacement(id, {}), **ray_amount(layout.device, counts[id])
            )
            for id in dict.fromkeys(of_devices + for_agents)
        }
        ours = version("agentic_rl")
        calls = (h.call(NodeActor.describe, resource, shared, ours) for h in holders.values())
        try:
            described = await asyncio.wait_for(asyncio.gather(*calls), _BOOKING_TIMEOUT_S)
        except asyncio.TimeoutError:
            raise UserError(f"another job has taken the cluster's {resource}s") from None
        nodes, numbers = {node.id: node for node in described}, {id: count() for id in counts}
        places = [(nodes[id], next(numbers[id])) for id in of_devices]
        return cls(layout, holders, places, [nodes[id] for id in for_agents])

    def node(self, device: int) -> Node:
        return self.places[device][0]

    def by_node(self, devices: Sequence[int]) -> list[list[int]]:
        return [list(some) for _, some in groupby(devices, lambda device: self.node(device).id)]

    def place(
        self,
        devices: Sequence[int],
        busy: Sequence[int],
        *,
        trains: bool = False,
        fsdp: bool = False,
    ) -> ActorPlacement:
        """Places a process on `devices`.

        The `busy` ones compute at the same time, and share cores.
        """
        node = self.node(devices[0])
        if self.node(devices[-1]) is not node:
            raise UserError("another job has taken devices, so a sampler no longer fits one node")
        numbers = [self.places[device][1] for device in devices]
        ids = [node.accelerator_ids[n] for n in numbers] if node.accelerator_ids else []
        threads = max(1, node.cores // sum(self.node(device) is node for device in busy))
        own = self.layout.device.environment(ids, trains=trains, fsdp=fsdp)
        environment = _on_any_device(node, threads, trains=trains) | own
        unset = {k: v for k, v in environment.defaults.items() if k not in node.own_variables}
        return ActorPlacement(node.id, unset | environment.required | marks(node.folder))

    def worker_places(self, plan: WorkerPlan) -> list[ActorPlacement]:
        nodes = self.agent_nodes or [node for node, number in self.places if number == 0]
        # Each accelerator's process keeps a core busy.
        cores = [max(1, node.cores - len(node.accelerator_ids)) for node in nodes]
        chosen = plan.spread(cores, on_every_node=bool(self.agent_nodes))
        on_node = Counter(chosen)
        if plan.is_automatic and len(chosen) > 1 and not self.agent_nodes:
            logger.warning(
                f"the agent runs in {len(chosen)} processes, each with its own globals and set-up, "
                "as rollout.workers is auto"
            )
        return [
            ActorPlacement(
                nodes[n].id,
                _BOUNDED_OUTPUT
                | marks(nodes[n].folder)
                | worker_variables(number, len(chosen), on_node[n]),
            )
            for number, n in enumerate(chosen)
        ]


def _on_any_device(node: Node, threads: int, *, trains: bool) -> Environment:
    required = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}  # Ray allows 1
    if trains:
        # A trainer may compile its small functions, which costs more than it saves on short runs.
        required["TORCHDYNAMO_DISABLE"] = "1"
    # Collectives go where Ray's own traffic does.
    interfaces = dict.fromkeys(INTERFACE_VARIABLES, node.interface) if node.interface else {}
    return Environment(required, interfaces)


async def _share_out(layout: Layout, labels: RoleLabels) -> tuple[list[str], list[str]]:
    """Returns the id of each device's node, and those of the nodes that labels give the agents."""

    def attempt() -> tuple[list[str], list[str]]:
        groups = NodeGroups(layout.device, offers(layout.device), labels)
        of_devices = [node.id for node, given in groups.share_out(layout) for _ in range(given)]
        return of_devices, [node.id for node in groups.of(AGENTS) if groups.has_labels(AGENTS)]

    for _ in range(_RELEASE_TIMEOUT_S):  # after a restart, our own last reservation may still stand
        try:
            return attempt()
        except UserError:
            await asyncio.sleep(1)
    return attempt()
