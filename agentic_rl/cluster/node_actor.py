"""The actor that holds a node's devices for a run. It imports no torch, so it starts at once."""

import os
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
import ray

from agentic_rl.core.errors import UserError
from agentic_rl.devices.host import usable_cores


@dataclass(frozen=True)
class Node:
    id: str
    cores: int
    accelerator_ids: list[str]
    interface: str | None  # the one that has the node's Ray address
    own_variables: frozenset[str]  # only their names


class NodeActor:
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
        return Node(
            context.get_node_id(), usable_cores(), ids, _interface(address), frozenset(os.environ)
        )


def _interface(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), None)
