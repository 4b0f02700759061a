"""The actor that holds a node's devices and watches its processes.

It imports no torch, so it starts at once and stays small.
"""

import glob
import os
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
import ray

from agentic_rl.cluster.monitor import Member, Monitor, Stack
from agentic_rl.cluster.reaper import FOLDER_VARIABLE, reaper
from agentic_rl.cluster.relay import RelayActor
from agentic_rl.devices.host import usable_cores
from agentic_rl.errors import UserError


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cores: int
    accelerator_ids: list[str]
    interface: str | None  # the one that has the node's Ray address
    own_variables: frozenset[str]  # only their names
    folder: Path  # for the run's temporary files; it marks the run's processes too


class NodeActor(RelayActor):
    def describe(self, resource: str, shared: dict[str, Path], our_version: str) -> Node:
        """`shared` are the folders that every node must see, by config key."""
        address, context = ray.util.get_node_ip_address(), ray.get_runtime_context()
        if (theirs := version("agentic_rl")) != our_version:
            raise UserError(f"node {address} has agentic_rl {theirs}, and this one {our_version}")
        for key, path in shared.items():
            if not path.exists():
                raise UserError(
                    f"{key}: node {address} does not see {path}; put it on shared storage"
                )
        # In order, so that neighbouring ranks get neighbouring devices.
        ids = sorted(context.get_accelerator_ids().get(resource, []), key=lambda id: (len(id), id))
        folder, variables = self._folder(context.get_job_id()), frozenset(os.environ)
        self._monitor = Monitor(folder)
        interface = _interface(address)
        return Node(
            context.get_node_id(), address, usable_cores(), ids, interface, variables, folder
        )

    def stalled(self, members: list[Member]) -> set[Member]:
        return self._monitor.stalled(members)

    def stacks(self, members: list[Member]) -> list[Stack]:
        return self._monitor.stacks(members)

    def end(self, members: list[Member]) -> None:
        self._monitor.end(members)

    def _folder(self, job_id: str) -> Path:
        """A private Ray has a reaper. In a joined one, this actor's acts when Ray ends the job."""
        if folder := os.environ.get(FOLDER_VARIABLE):
            return Path(folder)
        # Ray would keep what the agent printed, which the driver has shown, beside our own output.
        logs = glob.escape(str(Path("/proc/self/fd/1").resolve().parent))
        printed = f"{logs}/**/worker-*-{job_id}-*" if logs.endswith("/logs") else ""
        self._for_life = ExitStack()
        return self._for_life.enter_context(reaper(leftovers=printed))


def _interface(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), None)
