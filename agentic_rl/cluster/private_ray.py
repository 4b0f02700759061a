"""A Ray of the run's own, which listens on loopback and contacts no other host."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants

from agentic_rl.devices.device import Device, usable_cores

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray binds to the outward address, which it finds by routing to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray asks for a token by default, and would keep one in the user's home.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    # Every actor has an environment of its own, so none could use a worker started in advance.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}


@contextmanager
def private_ray(device: Device) -> Iterator[Path]:
    """Yields a scratch folder that lasts as long as this Ray."""
    with _environment(_SETTINGS), _ray_home() as home:
        ray_constants.ENABLE_RAY_CLUSTER = False  # this process read the variable at import
        users_home = {"HOME": str(Path.home())}
        try:
            with _environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
                ray.init(
                    address="local",
                    num_cpus=usable_cores(),
                    num_gpus=None if device.kind == "cuda" else 0,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": users_home},
                )
            yield Path(home)
        finally:
            ray.shutdown()


@contextmanager
def _ray_home() -> Iterator[str]:
    """Without this file in its home, Ray 2.61 asks cloud metadata servers where it runs."""
    with tempfile.TemporaryDirectory(prefix="agentic_rl-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield home


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
