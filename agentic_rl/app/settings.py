"""From a config's keys to the settings of trainer and agent."""

from dataclasses import replace

import torch

from agentic_rl.agent_runners import PolicySettings, RunnerSettings
from agentic_rl.app.inputs import ModelInputs
from agentic_rl.batching.forest import MIN_SHARED_TOKENS
from agentic_rl.cluster.layout import Layout
from agentic_rl.compat.agentsdk.runner import PluginSettings
from agentic_rl.config.schema import Config
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.devices.device import Device
from agentic_rl.gateway.answering import GatewaySettings
from agentic_rl.trainers.settings import (
    AdamSettings,
    ComputeSettings,
    LoraSettings,
    TrainerSettings,
)


def trainer_settings(config: Config, layout: Layout) -> TrainerSettings:
    keys, methods = config.trainer, [stage.algorithm for stage in config.stage_configs()]
    peak = config.cluster.peak_tflops
    return TrainerSettings(
        _compute(config, layout),
        AdamSettings(keys.adam_betas, keys.adam_eps, keys.weight_decay, keys.max_grad_norm),
        with_reference=any(method.kl_coef or method.name == "opsd" for method in methods),
        with_critic=any(method.name == "ppo" for method in methods),
        offload=layout.device.is_accelerator if keys.offload == "auto" else keys.offload,
        backend=keys.backend,
        peak_flops=None if peak == "auto" else peak * 1e12,
    )


def _compute(config: Config, layout: Layout) -> ComputeSettings:
    keys, budget = config.trainer, config.trainer.micro_batch_tokens
    lora = LoraSettings(keys.lora_rank or 0, keys.lora_alpha, keys.lora_targets, config.model.path)
    return ComputeSettings(
        device=layout.device,
        dtype=model_dtype(config, layout.device),
        micro_batch_tokens=None if budget == "auto" else budget,
        min_shared_tokens=MIN_SHARED_TOKENS if config.trainer.share_prefixes else None,
        parallelism=layout.trainer,
        recompute=None if keys.recompute == "auto" else keys.recompute,
        lora=lora if keys.lora_rank else None,
    )


def model_dtype(config: Config, device: Device) -> torch.dtype:
    name = config.model.dtype
    return device.default_dtype if name == "auto" else getattr(torch, name)


def policy_settings(config: Config, model: ModelInputs) -> PolicySettings:
    keys, vocabulary = config.model, model.architecture.vocab_size
    return PolicySettings(
        model.context_tokens,
        vocabulary,
        model.template.kwargs,
        keys.tool_format,
        keys.image_options if keys.vision else None,
        model.template.text,
    )


def gateway_settings(config: Config) -> GatewaySettings | None:
    keys = config.gateway
    most_bytes = int(keys.max_body_mib * 2**20)
    settings = GatewaySettings(most_bytes, **keys.model_dump(exclude={"enabled", "max_body_mib"}))
    return settings if keys.enabled else None


def runner_settings(config: Config) -> RunnerSettings:
    agent, rollout = config.agent, config.rollout
    plugin = PluginSettings(
        agent.name,
        agent.max_steps,
        rollout.group_size,
        sampling_settings(config),
        rollout.max_prompt_tokens,
        agent.stepwise,
    )
    return RunnerSettings(agent.timeout_s, rollout.max_episodes_per_worker, plugin)


def sampling_settings(config: Config) -> SamplingSettings:
    rollout = config.rollout
    return SamplingSettings(
        max_new_tokens=rollout.reply_tokens,
        min_new_tokens=rollout.min_new_tokens,
        temperature=rollout.temperature,
        top_k=rollout.top_k,
        top_p=rollout.top_p,
        min_p=rollout.min_p,
    )


def evaluation_settings(config: Config) -> SamplingSettings:
    rollout, temperature = config.rollout, config.rollout.eval_temperature
    if temperature == "auto":  # greedy samples of one task would all be alike
        temperature = rollout.temperature if rollout.eval_samples > 1 else 0.0
    return replace(sampling_settings(config), temperature=temperature)
