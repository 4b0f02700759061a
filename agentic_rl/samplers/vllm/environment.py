"""What vLLM needs of its process."""

import os
import tempfile

from agentic_rl.devices.device import Device
from agentic_rl.devices.host import short_path
from agentic_rl.devices.rendezvous import TIMEOUT
from agentic_rl.devices.vllm_cpu import OPT_IN
from agentic_rl.samplers.vllm.plugin import OWNER_VARIABLE


def engine_environment(device: Device) -> dict[str, str]:
    # vllm-ascend would claim the machine too, wherever it is installed.
    only_ours = {} if device.is_accelerator else {"VLLM_PLUGINS": "agentic_rl_cpu,agentic_rl"}
    timeout_s = str(int(TIMEOUT.total_seconds()))
    sockets = os.environ.get("VLLM_RPC_BASE_PATH") or tempfile.gettempdir()
    return only_ours | {
        "VLLM_RPC_BASE_PATH": short_path(sockets),
        "VLLM_ENGINE_READY_TIMEOUT_S": timeout_s,
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": timeout_s,
        OWNER_VARIABLE: str(os.getpid()),
        OPT_IN: str(int(not device.is_accelerator)),
        # A replica never spans nodes. Unset, vLLM finds its address by routing to a public one.
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "ERROR"),
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would inherit threads' locks
        "VLLM_USE_V2_MODEL_RUNNER": "0",  # its sampler has no place for `report_tempered_logprobs`
    }
