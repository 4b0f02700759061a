"""The vLLM back end, and what vLLM needs of its process."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedConfig

from agentic_rl.devices.device import Device
from agentic_rl.devices.host import short_path
from agentic_rl.devices.packages import Package
from agentic_rl.devices.rendezvous import TIMEOUT
from agentic_rl.devices.vllm_cpu import OPT_IN
from agentic_rl.errors import UserError
from agentic_rl.models.registry import can_branch
from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.samplers.backend import HostedSampler, SamplerBackend, SamplerMemory
from agentic_rl.samplers.vllm.plugin import OWNER_VARIABLE
from agentic_rl.weights.hf_folder import WeightFiles

_WORKING_BYTES = 3 * 2**30  # assumed for its activations, logits and collectives


class Vllm(SamplerBackend):
    used_keys = tuple(
        f"rollout.{key}"
        for key in ("tensor_parallel", "sleep_level", "memory_fraction", "capture_graphs")
    )
    distributions = ("vllm",)

    async def open(self, folder: Path) -> HostedSampler:
        os.environ.update(engine_environment(self.settings.device))  # it reads some on import
        with heavy_imports():
            from agentic_rl.samplers.vllm.sampler import VllmSampler

        return await VllmSampler.start(folder, self.settings, self.sleep_level)

    @classmethod
    def packages(cls, device: Device) -> tuple[Package, ...]:
        return device.vllm_packages

    @classmethod
    def check_model(cls, model: PreTrainedConfig, device: Device) -> None:
        if not (device.is_accelerator or can_branch(model)):
            raise UserError(
                f"rollout.backend: on a CPU, vLLM cannot run this {model.model_type} model"
            )

    @classmethod
    def check_weights(cls, files: WeightFiles) -> None:
        if strays := files.strays():
            raise UserError(
                f"vLLM would load {strays[0]}, which transformers takes for no part of the model; "
                "remove it, and any index that lists it"
            )

    @property
    def sleep_level(self) -> int | None:
        level, trusted = self.settings.config.sleep_level, self.settings.device.trusted_sleep_level
        return (trusted if level == "auto" else level) if self.settings.sleeps else None

    @property
    def sleep_is_in_doubt(self) -> bool:
        return (self.sleep_level or 0) > self.settings.device.trusted_sleep_level

    def memory(self, weights: float, token: int, device_bytes: int, most: float) -> SamplerMemory:
        memory, level = super().memory(weights, token, device_bytes, most), self.sleep_level
        if self.settings.device.is_accelerator:
            least = weights + _WORKING_BYTES
            awake = max(self.settings.config.memory_fraction * device_bytes, least)
            memory = replace(
                memory, awake=awake, cache_tokens=int((awake - least) / token) if token else None
            )
        return replace(
            memory, asleep=0 if level else weights, asleep_on_host=weights * (level == 1)
        )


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
