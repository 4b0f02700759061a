"""From our settings to vLLM's engine and sampling parameters."""

import math
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from vllm import AsyncEngineArgs, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from agentic_rl.models.architecture import read_config
from agentic_rl.models.registry import can_branch
from agentic_rl.samplers.backend import SamplerSettings
from agentic_rl.samplers.reply import GrowingReply

_LOWEST_TEMPERATURE = 0.01  # vLLM silently raises lower ones to this
_UNKNOWN_TO_TRANSFORMERS = ("extrapolation_factor", "apply_yarn_scaling")
_ORIGINAL = "original_max_position_embeddings"


def start_engine(folder: Path, settings: SamplerSettings) -> AsyncLLM:
    keys = settings.config
    own = settings.device.vllm_arguments(keys.memory_fraction)
    arguments = AsyncEngineArgs(
        model=str(folder),
        config_format="hf",  # a Mistral folder has a second config, and second weights
        load_format="safetensors",
        dtype=settings.dtype,
        max_model_len=settings.context_tokens,
        hf_overrides=rope_overrides(read_config(folder)),
        tensor_parallel_size=keys.tensor_parallel,
        distributed_executor_backend="mp" if keys.tensor_parallel > 1 else "uni",
        worker_extension_cls="agentic_rl.samplers.vllm.worker.WorkerExtension",
        enable_sleep_mode=settings.sleeps,
        enable_prefix_caching=keys.share_prefixes,
        scheduling_policy="priority",
        logprobs_mode="raw_logprobs",
        skip_tokenizer_init=True,
        generation_config="vllm",  # not the model's own sampling defaults
        disable_log_stats=True,
        use_tqdm_on_load=False,
        **{"enforce_eager": not keys.capture_graphs} | own,
    )
    # In its default context, vLLM gives even the largest GPU the smallest batches.
    return AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.LLM_CLASS)


def sampling_params(reply: GrowingReply, seed: int, ends: frozenset[int]) -> SamplingParams:
    """vLLM's parameters for the rest of the reply."""
    settings, room = reply.settings, reply.max_length - len(reply.tokens)
    if 0 < settings.temperature < _LOWEST_TEMPERATURE:
        raise ValueError(f"with vLLM, temperature must be 0 or at least {_LOWEST_TEMPERATURE}")
    return SamplingParams(
        max_tokens=room,
        min_tokens=min(room, max(0, settings.min_new_tokens - len(reply.logprobs))),
        temperature=settings.temperature,
        top_k=(settings.top_k or 0) if settings.top_p else 1,
        top_p=settings.top_p or 1.0,
        min_p=settings.min_p,
        presence_penalty=settings.presence_penalty,
        frequency_penalty=settings.frequency_penalty,
        seed=seed,
        logprobs=0,  # of the chosen token alone
        flat_logprobs=True,
        detokenize=False,
        ignore_eos=True,
        stop_token_ids=sorted(ends),
        # Stop strings are ours to find, as they may span a weight update.
        output_kind=RequestOutputKind.DELTA if settings.stop else RequestOutputKind.FINAL_ONLY,
    )


def rope_overrides(config: PreTrainedConfig) -> dict[str, Any]:
    """vLLM's `hf_overrides`. The two libraries read different keys for YaRN's attention scale."""
    if not can_branch(config) or config.rope_parameters["rope_type"] != "yarn":
        return {}
    rope = {k: v for k, v in config.rope_parameters.items() if k not in _UNKNOWN_TO_TRANSFORMERS}
    _, scale = ROPE_INIT_FUNCTIONS["yarn"](config)
    factor = rope["factor"] or config.max_position_embeddings / rope[_ORIGINAL]
    built_in = 1 + 0.1 * math.log(max(factor, 1))  # vLLM multiplies `attn_factor` by this
    return {"rope_parameters": rope | {"factor": factor, "attn_factor": scale / built_in}}
