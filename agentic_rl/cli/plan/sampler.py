"""The memory of one of a sampler's devices. This is arithmetic, and not a dry run."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from agentic_rl.cli.plan.hardware import GIB
from agentic_rl.cli.settings import model_dtype
from agentic_rl.cluster.layout import Layout
from agentic_rl.config.schema import Config
from agentic_rl.samplers.settings import EMBEDDED_CACHE_SHARE
from agentic_rl.weights.architecture import can_branch, head_size

_VLLM_WORKING_BYTES = 3 * GIB  # assumed for its activations, logits and collectives


@dataclass(frozen=True)
class SamplerMemory:
    weights: float
    awake: float
    asleep: float
    asleep_on_host: float
    cache_tokens: int | None  # of a replica; None for a model whose cache we do not know


def sampler_memory(
    config: Config,
    layout: Layout,
    model: PreTrainedConfig,
    parameters: int,
    device_bytes: int,
    episode_tokens: int,
) -> SamplerMemory:
    rollout, device = config.rollout, layout.device
    width = model_dtype(config, device).itemsize
    weights = parameters * width / layout.replica_size
    token = _cached_values(model, layout.replica_size) * width if can_branch(model) else 0
    if rollout.backend == "vllm" and device.is_accelerator:
        awake = rollout.memory_fraction * device_bytes
        cache = max(0, awake - weights - _VLLM_WORKING_BYTES)
        awake = max(awake, weights + _VLLM_WORKING_BYTES)
    else:
        cache = max(EMBEDDED_CACHE_SHARE * device_bytes, episode_tokens * token)
        step = config.episodes_per_step * episode_tokens * token / layout.replicas
        # On a CPU, only the pages that are written count.
        awake = weights + (cache if device.is_accelerator else min(cache, step))
    level = device.trusted_sleep_level if rollout.sleep_level == "auto" else rollout.sleep_level
    sleeps = rollout.backend == "vllm" and not layout.disaggregated
    return SamplerMemory(
        weights=weights,
        awake=awake,
        asleep=0 if sleeps else weights,
        asleep_on_host=weights if sleeps and level == 1 else 0,
        cache_tokens=int(cache / token) if token else None,
    )


def _cached_values(model: PreTrainedConfig, devices: int) -> int:
    """For a token, on one device. With more devices than key-value heads, vLLM copies the heads."""
    heads = max(1, model.num_key_value_heads // devices)
    return 2 * model.num_hidden_layers * heads * head_size(model)
