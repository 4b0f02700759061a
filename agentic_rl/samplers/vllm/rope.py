"""Making vLLM rotate positions as transformers, and so the trainer, does."""

import math
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from agentic_rl.weights.architecture import can_branch

_UNKNOWN_TO_TRANSFORMERS = ("extrapolation_factor", "apply_yarn_scaling")
_ORIGINAL = "original_max_position_embeddings"


def rope_overrides(config: PreTrainedConfig) -> dict[str, Any]:
    """vLLM's `hf_overrides`. The two libraries read different keys for YaRN's attention scale."""
    if not can_branch(config) or config.rope_parameters["rope_type"] != "yarn":
        return {}
    rope = {k: v for k, v in config.rope_parameters.items() if k not in _UNKNOWN_TO_TRANSFORMERS}
    _, scale = ROPE_INIT_FUNCTIONS["yarn"](config)
    factor = rope["factor"] or config.max_position_embeddings / rope[_ORIGINAL]
    built_in = 1 + 0.1 * math.log(max(factor, 1))  # vLLM multiplies `attn_factor` by this
    return {"rope_parameters": rope | {"factor": factor, "attn_factor": scale / built_in}}
