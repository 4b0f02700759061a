"""Qwen3.5 and Qwen3-Next, in which most layers are recurrent: gated delta nets."""

from transformers import PreTrainedConfig

_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
CHUNK = 64  # the kernels round a length up to this
CALL_TOKENS = 4096  # with padding; it bounds a kernel's working memory


def has_delta_net(config: PreTrainedConfig) -> bool:
    """Whether it is one of these. They have no family, but the `hf` trainer can branch them."""
    return config.model_type in _TYPES


def kernel_bytes(tokens: int, heads: int, key_size: int, value_size: int) -> int:
    """What a call's backward pass needs with the costliest kernel, which is transformers 5.5's."""
    return 4 * tokens * heads * (CHUNK**2 // 3 + 12 * (key_size + value_size))
