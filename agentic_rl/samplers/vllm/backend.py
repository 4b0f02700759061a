"""The vLLM back end, and what vLLM needs of its process."""

import os
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from transformers import PreTrainedConfig

from agentic_rl.devices.device import Device
from agentic_rl.devices.host import short_path
from agentic_rl.devices.packages import Package
from agentic_rl.devices.rendezvous import TIMEOUT
from agentic_rl.devices.vllm_cpu import OPT_IN
from agentic_rl.errors import UserError
from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.samplers.backend import LOOPBACK, EngineBackend, HostedSampler
from agentic_rl.samplers.overrides import ignored_setting, is_compared
from agentic_rl.samplers.vllm.plugin import OWNER_VARIABLE

_TEXT_ONLY = frozenset({"Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"})


class Vllm(EngineBackend):
    title = "vLLM"
    used_keys = (
        *("rollout.tensor_parallel", "rollout.expert_parallel", "rollout.engine_options"),
        *("rollout.sleep_level", "rollout.memory_fraction", "rollout.capture_graphs"),
        "model.vision",
    )
    distributions = ("vllm",)
    spans_nodes = True

    async def open(self, folder: Path) -> HostedSampler:
        self._set_variables()
        with heavy_imports():
            from agentic_rl.samplers.vllm.sampler import VllmSampler

        return await VllmSampler.start(folder, self.settings, self.sleep_level)

    def follow(self, folder: Path, on_death: Callable[[], None]) -> object:
        self._set_variables()
        with heavy_imports():
            from agentic_rl.samplers.vllm.engine import start_followers

        workers = start_followers(folder, self.settings)
        workers.register_failure_callback(on_death)
        return workers

    def _set_variables(self) -> None:
        """vLLM reads some as it is imported."""
        device, rank = self.settings.device, self.settings.rank
        os.environ.update(engine_environment(device, rank.address if rank else LOOPBACK))
        if self.settings.config.expert_parallel > 1:
            os.environ.update(device.expert_parallel_defaults | os.environ)

    @classmethod
    def packages(cls, device: Device) -> tuple[Package, ...]:
        return device.vllm_packages

    @classmethod
    def check_model(cls, model: PreTrainedConfig, device: Device) -> None:
        if not (device.is_accelerator or is_compared(model)):
            raise UserError(
                f"rollout.backend: on a CPU, vLLM cannot run this {model.model_type} model"
            )
        if unknown := _TEXT_ONLY.intersection(model.architectures or ()):
            raise UserError(
                "rollout.backend: vLLM runs Qwen3.5 only with its vision encoder, as published, "
                f"and this model is a {min(unknown)}"
            )
        has_torchvision = device.is_accelerator or find_spec("torchvision")  # vLLM brings it there
        if model.model_type.startswith("qwen3_5") and not has_torchvision:
            raise UserError("rollout.backend: vLLM needs torchvision for Qwen3.5; install it")
        if key := ignored_setting(model):
            raise UserError(
                f"rollout.backend: vLLM would ignore this model's {key}: {getattr(model, key)}"
            )


def engine_environment(device: Device, address: str = LOOPBACK) -> dict[str, str]:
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
        "VLLM_HOST_IP": address,  # unset, vLLM finds its address by routing to a public one
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "ERROR"),
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would inherit threads' locks
        "VLLM_USE_V2_MODEL_RUNNER": "0",  # its sampler has no place for `report_tempered_logprobs`
    }
