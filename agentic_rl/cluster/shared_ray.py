"""A Ray cluster that is already running, and whose nodes lack the user's agent."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from agentic_rl.cluster.agent_folder import excludes
from agentic_rl.cluster.layout import Layout, Supply
from agentic_rl.cluster.nodes import free_devices
from agentic_rl.core.agent_path import is_in_a_file, split_agent_path
from agentic_rl.core.errors import UserError
from agentic_rl.devices.rendezvous import TcpRendezvous, serve_rendezvous
from agentic_rl.devices.selection import DEVICES


@dataclass(frozen=True)
class AgentCode:
    folder: Path | None  # None for a module that is installed
    path: str  # for a process that works in that folder

    @classmethod
    def of(cls, agent_path: str) -> "AgentCode":
        source, _ = split_agent_path(agent_path)
        if not source:  # a served model needs no agent
            return cls(None, agent_path)
        if is_in_a_file(agent_path):
            return cls(Path(source).parent, Path(agent_path).name)
        top = source.partition(".")[0]
        is_here = Path(top).is_dir() or Path(f"{top}.py").is_file()
        return cls(Path.cwd() if is_here else None, agent_path)

    def runtime_env(self, run_dir: Path, sent_anyway: Sequence[str] = ()) -> dict[str, Any]:
        """It has no variables, as Ray's dashboard would show their values."""
        if not self.folder:
            return {}
        left_out = excludes(self.folder, run_dir, sent_anyway)
        return {"working_dir": str(self.folder), "excludes": left_out}


@dataclass(frozen=True)
class SharedRay:
    address: str
    wanted: str
    code: AgentCode
    run_dir: Path
    send_files: Sequence[str] = ()

    @property
    def agent_path(self) -> str:
        return self.code.path

    def supply(self) -> Supply:
        with self._connected({}):
            present = [d for d in DEVICES.values() if d.ray_resource in ray.cluster_resources()]
            device = DEVICES.get(self.wanted) or next(iter(present), DEVICES["cpu"])
            return Supply(device, tuple(free_devices(device).values()))

    @contextmanager
    def running(self, layout: Layout) -> Iterator[TcpRendezvous]:
        with (
            self._connected(self.code.runtime_env(self.run_dir, self.send_files)),
            serve_rendezvous(ray.util.get_node_ip_address()) as rendezvous,
        ):
            yield rendezvous

    @contextmanager
    def _connected(self, runtime_env: dict[str, Any]) -> Iterator[None]:
        try:
            ray.init(self.address, runtime_env=runtime_env, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise UserError(f"cluster.address: cannot join {self.address}: {error}") from error
        try:
            yield
        finally:
            ray.shutdown()
