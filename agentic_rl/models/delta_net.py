"""Qwen3.5 and Qwen3-Next, in which most layers are recurrent: gated delta nets."""

from transformers import PreTrainedConfig

_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")


def has_delta_net(config: PreTrainedConfig) -> bool:
    """Whether it is one of these. They have no family, but the `hf` trainer can branch them."""
    return config.model_type in _TYPES
