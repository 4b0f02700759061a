"""Where an engine reads a model's config otherwise than transformers, which the trainer follows."""

import math
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from agentic_rl.models.delta_net import has_delta_net
from agentic_rl.models.registry import can_branch

SMOLVLM = ("idefics3", "smolvlm")
_DEEPSEEK = "deepseek_v3"
_UNKNOWN_TO_TRANSFORMERS = ("extrapolation_factor", "apply_yarn_scaling")
_ORIGINAL = "original_max_position_embeddings"


def is_compared(config: PreTrainedConfig) -> bool:
    """Whether vLLM is known to compute this model as transformers does, and can on a CPU."""
    if has_delta_net(config):
        return config.get_text_config().rope_parameters["rope_type"] == "default"
    is_recurrent = "linear_attention" in (getattr(config, "layer_types", None) or ())
    return config.model_type in (_DEEPSEEK, "glm4_moe") or (can_branch(config) and not is_recurrent)


def ignored_setting(config: PreTrainedConfig) -> str | None:
    """Returns a setting that vLLM would ignore, and so compute another model."""
    if config.model_type != _DEEPSEEK:
        return None
    fixed = {"rope_interleave": True, "attention_bias": False}
    return next((key for key, value in fixed.items() if getattr(config, key) != value), None)


def hf_overrides(config: PreTrainedConfig) -> dict[str, Any]:
    if config.model_type in SMOLVLM:  # vLLM reads the inner one, and transformers the outer
        return {"text_config": {"tie_word_embeddings": config.tie_word_embeddings}}
    if config.model_type != _DEEPSEEK:
        return _yarn(config)
    # transformers neither reads nor writes these. Without them, vLLM routes as DeepSeek-V2 does.
    return _yarn(config) | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def _yarn(config: PreTrainedConfig) -> dict[str, Any]:
    """The two libraries read different keys for YaRN's attention scale."""
    if not is_compared(config) or config.get_text_config().rope_parameters["rope_type"] != "yarn":
        return {}
    rope = {k: v for k, v in config.rope_parameters.items() if k not in _UNKNOWN_TO_TRANSFORMERS}
    _, scale = ROPE_INIT_FUNCTIONS["yarn"](config)
    factor = rope["factor"] or config.max_position_embeddings / rope[_ORIGINAL]
    own = rope if config.model_type == _DEEPSEEK else {}
    growth = 0.1 * math.log(max(factor, 1))
    # vLLM multiplies `attn_factor` by this.
    built_in = (1 + growth * own.get("mscale", 1)) / (1 + growth * own.get("mscale_all_dim", 0))
    return {"rope_parameters": rope | {"factor": factor, "attn_factor": scale / built_in}}
