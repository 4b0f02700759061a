"""From a config's keys to the settings of trainer and agent."""

import torch

from agentic_rl.agents.plugin.runner import PluginSettings
from agentic_rl.agents.runners import RunnerSettings
from agentic_rl.batching.forest import MIN_SHARED_TOKENS
from agentic_rl.cluster.layout import Layout
from agentic_rl.config.schema import Config
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.trainers.settings import AdamSettings, ComputeSettings, TrainerSettings


def trainer_settings(config: Config, layout: Layout) -> TrainerSettings:
    keys = config.trainer
    return TrainerSettings(
        _compute(config, layout),
        AdamSettings(keys.adam_betas, keys.adam_eps, keys.weight_decay, keys.max_grad_norm),
        with_reference=config.algorithm.kl_coef > 0,
        with_critic=config.algorithm.name == "ppo",
        offload=layout.device.is_accelerator if keys.offload == "auto" else keys.offload,
    )


def _compute(config: Config, layout: Layout) -> ComputeSettings:
    dtype, budget = config.model.dtype, config.trainer.micro_batch_tokens
    return ComputeSettings(
        device=layout.device,
        dtype=layout.device.default_dtype if dtype == "auto" else getattr(torch, dtype),
        micro_batch_tokens=None if budget == "auto" else budget,
        min_shared_tokens=MIN_SHARED_TOKENS if config.trainer.share_prefixes else None,
        parallelism=layout.trainer,
        recompute=config.trainer.recompute,
    )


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
        max_new_tokens=rollout.max_new_tokens,
        min_new_tokens=rollout.min_new_tokens,
        temperature=rollout.temperature,
        top_k=rollout.top_k,
        top_p=rollout.top_p,
        min_p=rollout.min_p,
    )
