"""From a config's keys to the sampler that they describe."""

from collections.abc import Callable

import torch

from agentic_rl.cluster.layout import Layout
from agentic_rl.config.schema import Config
from agentic_rl.core.errors import UserError
from agentic_rl.devices.device import Device
from agentic_rl.samplers.settings import EmbeddedSettings, SamplerSettings, VllmSettings
from agentic_rl.samplers.vllm.environment import VLLM_VERSION, installed_version

_INSTALL = "`script/install.sh vllm` installs it"


def with_backend_chosen(config: Config, device: Device, warn: Callable[[str], None]) -> Config:
    rollout, installed = config.rollout, installed_version()
    backend = rollout.backend
    if backend == "auto":
        prefers_vllm = device.is_accelerator and installed
        backend = "vllm" if prefers_vllm or rollout.tensor_parallel > 1 else "embedded"
        if device.is_accelerator and backend == "embedded":
            warn(f"vLLM is absent, so the slower embedded sampler is used; {_INSTALL}")
    if backend == "embedded" and rollout.tensor_parallel > 1:
        raise UserError("rollout.tensor_parallel needs rollout.backend to be vllm")
    if backend == "vllm" and installed != VLLM_VERSION:
        found = f"{installed} is installed" if installed else f"it is absent; {_INSTALL}"
        raise UserError(f"rollout.backend: this run needs vLLM {VLLM_VERSION}, and {found}")
    return config.with_values({"rollout.backend": backend})


def sampler_settings(
    config: Config, layout: Layout, dtype: torch.dtype, context_tokens: int
) -> SamplerSettings:
    rollout = config.rollout
    if rollout.backend == "embedded":
        return EmbeddedSettings(layout.device, dtype, context_tokens)
    level = 2 if rollout.sleep_level == "auto" else rollout.sleep_level
    return VllmSettings(
        layout.device,
        dtype,
        context_tokens,
        rollout.tensor_parallel,
        rollout.memory_fraction,
        sleep_level=None if layout.disaggregated else level,
    )
