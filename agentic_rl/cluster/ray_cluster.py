"""The Ray cluster that a run lives on: one of its own, or one that it joins."""

import logging
import os
import secrets
import signal
import site
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import ray
from ray._private import ray_constants

from agentic_rl.cluster.agent_folder import excludes
from agentic_rl.cluster.layout import AvailableDevices, Layout
from agentic_rl.cluster.node_groups import OfferedDevices
from agentic_rl.cluster.nodes import offers, ray_amount
from agentic_rl.cluster.reaper import marking, reaper
from agentic_rl.cluster.variables import INTERFACE_VARIABLES, with_variables
from agentic_rl.devices.host import short_path, usable_cores
from agentic_rl.devices.rendezvous import (
    FileRendezvous,
    Rendezvous,
    TcpRendezvous,
    serve_rendezvous,
)
from agentic_rl.devices.selection import DEVICES, local_device
from agentic_rl.errors import UserError
from agentic_rl.runtime.load_object import is_in_a_file, split_agent_path

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray binds to the outward address, which it finds by routing to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # Ray would keep one of its own in the user's home.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    # Every actor has an environment of its own, so none could use a worker started in advance.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    # Ray would keep a record of every call, for a dashboard that is not there.
    "RAY_task_events_report_interval_ms": "0",
    # At Ray's default of 15, any other process displaces one thread, and the rest wait for it.
    "RAY_worker_niceness": "0",
    # Otherwise collectives listen on whatever address the host's name resolves to.
    **dict.fromkeys(INTERFACE_VARIABLES, "lo"),
}


class RayCluster(Protocol):
    @property
    def sent_folder(self) -> Path | None:
        """The folder of which a rollout worker there has a copy, as its working directory."""
        ...

    def available(self) -> AvailableDevices:
        """Starts nothing."""
        ...

    def running(self, layout: Layout) -> AbstractContextManager[Rendezvous]:
        """Inside this, the process is connected."""
        ...


@dataclass(frozen=True)
class PrivateRay:
    wanted: str
    sent_folder = None

    def available(self) -> AvailableDevices:
        device = local_device(self.wanted)
        count = device.count()
        return AvailableDevices(device, None if count is None else (count,))

    @contextmanager
    def running(self, layout: Layout) -> Iterator[FileRendezvous]:
        """Runs a private Ray. At the end, all its processes are gone, and so are its logs."""
        _stay_on_loopback()
        with _with_settings(), reaper(os.environ.get("RAY_TMPDIR") or None) as folder:
            users_home = {"HOME": str(Path.home())}
            try:
                with marking(folder), with_variables(_living_in(folder)), _deaf_to_sigterm():
                    ray.init(
                        address="local",
                        **_amounts(layout),
                        include_dashboard=False,
                        logging_level=logging.ERROR,
                        runtime_env={"env_vars": users_home},
                    )
                _kill_at_shutdown()
                yield FileRendezvous(folder)
            finally:
                ray.shutdown()


@contextmanager
def _with_settings() -> Iterator[None]:
    """Ray read its variables when this process imported it, so it must read them again."""
    try:
        with with_variables(_SETTINGS):
            ray._config.initialize("")
            yield
    finally:
        ray._config.initialize("")


@contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """Processes that start inside this never get SIGTERM, whatever handler they set for it.

    A scheduler sends it to every process of a job, and the run needs Ray to save.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _kill_at_shutdown() -> None:
    """Ray would send each of its processes SIGTERM first, and wait a second for it."""
    node: Any = ray._private.worker._global_node
    kill = node.kill_all_processes
    node.kill_all_processes = lambda **options: kill(**options | {"allow_graceful": False})


def _amounts(layout: Layout) -> dict[str, Any]:
    cores = {"num_cpus": max(usable_cores(), layout.devices)}
    return {"num_gpus": 0} | ray_amount(layout.device, layout.devices) | cores


def _stay_on_loopback() -> None:
    """This process read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER when it imported Ray."""
    if not hasattr(ray_constants, "ENABLE_RAY_CLUSTER"):
        raise UserError(f"Ray {ray.__version__} cannot be kept on loopback; install ray==2.61.0")
    ray_constants.ENABLE_RAY_CLUSTER = False


def _living_in(folder: Path) -> dict[str, str]:
    """The variables that make this folder Ray's home, and its place for logs and sockets."""
    # Without this file in its home, Ray 2.61 asks cloud metadata servers where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": short_path(folder),
    }


@dataclass(frozen=True)
class AgentCode:
    folder: Path | None  # None for a module that is installed

    @classmethod
    def of(cls, agent_path: str) -> "AgentCode":
        source, _ = split_agent_path(agent_path)
        if not source:  # a served model needs no agent
            return cls(None)
        if is_in_a_file(agent_path):
            return cls(Path(source).parent)
        top = source.partition(".")[0]
        is_here = Path(top).is_dir() or Path(f"{top}.py").is_file()
        return cls(Path.cwd() if is_here else None)

    def runtime_env(self, run_dir: Path, sent_anyway: Sequence[str] = ()) -> dict[str, Any]:
        """Returns Ray's `runtime_env`, with no variables, as the dashboard would show them."""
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
    def sent_folder(self) -> Path | None:
        return self.code.folder

    def available(self) -> AvailableDevices:
        with self._connected({}):
            present = [d for d in DEVICES.values() if d.ray_resource in ray.cluster_resources()]
            device = DEVICES.get(self.wanted) or next(iter(present), DEVICES["cpu"])
            nodes = offers(device)
            return OfferedDevices(device, tuple(node.free for node in nodes if node.free), nodes)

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
