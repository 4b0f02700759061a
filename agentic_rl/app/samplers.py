"""From a config's keys to the sampler that they describe."""

import torch

from agentic_rl.cluster.layout import Layout
from agentic_rl.config.schema import Config
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.devices.device import Device
from agentic_rl.devices.packages import first_problem
from agentic_rl.errors import UserError
from agentic_rl.runtime.log import logger
from agentic_rl.samplers.settings import EmbeddedSettings, SamplerSettings, VllmSettings


def with_backend_chosen(config: Config, device: Device, *, is_here: bool = True) -> Config:
    """For a device that is elsewhere, vLLM is taken to be installed there."""
    rollout, lacking = config.rollout, is_here and first_problem(device.vllm_packages)
    backend = rollout.backend
    if backend == "auto":
        prefers_vllm = device.is_accelerator and not lacking and not config.model.vision
        backend = "vllm" if prefers_vllm or rollout.tensor_parallel > 1 else "embedded"
        if device.is_accelerator and backend == "embedded" and lacking:
            logger.warning(f"the slower embedded sampler is used, as {lacking}")
    if backend == "embedded" and rollout.tensor_parallel > 1:
        raise UserError("rollout.tensor_parallel needs rollout.backend to be vllm")
    if backend == "vllm" and lacking:
        raise UserError(f"rollout.backend: {lacking}")
    return config.with_values({"rollout.backend": backend})


def sampler_settings(
    config: Config,
    layout: Layout,
    dtype: torch.dtype,
    context_tokens: int,
    template: TemplateChoice,
) -> SamplerSettings:
    rollout = config.rollout
    if rollout.backend == "embedded":
        return EmbeddedSettings(
            layout.device,
            dtype,
            context_tokens,
            shares_prefixes=rollout.share_prefixes,
            template=template,
        )
    level = (
        layout.device.trusted_sleep_level if rollout.sleep_level == "auto" else rollout.sleep_level
    )
    return VllmSettings(
        layout.device,
        dtype,
        context_tokens,
        rollout.tensor_parallel,
        rollout.memory_fraction,
        sleep_level=None if layout.disaggregated else level,
        capture_graphs=rollout.capture_graphs,
        shares_prefixes=rollout.share_prefixes,
        template=template,
    )
