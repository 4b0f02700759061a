"""What vLLM needs of its process, and of the installation."""

import os
from importlib.metadata import PackageNotFoundError, version

from agentic_rl.devices.device import Device
from agentic_rl.devices.vllm_cpu import OPT_IN
from agentic_rl.samplers.vllm.owner import OWNER_VARIABLE

VLLM_VERSION = "0.23.0"  # exactly: the worker extension and the CPU platform use its internals


def installed_version() -> str | None:
    try:
        return version("vllm").partition("+")[0]
    except PackageNotFoundError:
        return None


def engine_environment(device: Device) -> dict[str, str]:
    return {
        OWNER_VARIABLE: str(os.getpid()),
        OPT_IN: str(int(device.kind == "cpu")),
        # A replica never spans nodes. Unset, vLLM finds its address by routing to a public one.
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "ERROR"),
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would inherit threads' locks
        "VLLM_USE_V2_MODEL_RUNNER": "0",  # its sampler has no place for `report_tempered_logprobs`
    }
