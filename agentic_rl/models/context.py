"""How long a context a model's config allows, with its rotary (RoPE) scaling."""

import sys
from typing import Any

from transformers import PreTrainedConfig

_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_target_positions", "max_sequence_length", "max_seq_length", "seq_len"),
)
_ALREADY_SCALED = ("su", "longrope", "llama3")  # their configs state the extended length
_ORIGINAL = "original_max_position_embeddings"


def context_limit(config: PreTrainedConfig) -> int:
    """The most tokens that the model takes, as vLLM derives it. A recurrent model may have none."""
    text = config.get_text_config()
    stated = [length for key in _LENGTH_KEYS if (length := getattr(text, key, None))]
    length, factor = getattr(text, "model_max_length", None) or min(stated, default=None), 1.0
    if length is None:
        return sys.maxsize
    for rope in () if "gemma3" in text.model_type else _ropes(text):
        if rope["rope_type"] not in _ALREADY_SCALED:
            factor = rope.get("factor", factor) or 1.0
        if rope["rope_type"] == "yarn":
            length = rope[_ORIGINAL]
    return int(length * factor)


def trainable_context(config: PreTrainedConfig) -> int:
    """The part of `context_limit` in which a token's log-prob does not depend on its batch.

    Past their original length, dynamic RoPE and LongRoPE take other frequencies for the whole
    batch, so a trainer would not compute what a sampler did.
    """
    text, limits = config.get_text_config(), [context_limit(config)]
    for rope in _ropes(text):
        if rope["rope_type"] in ("dynamic", "longrope"):
            limits.append(rope.get(_ORIGINAL) or text.max_position_embeddings)
    return min(limits)


def _ropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """One for the model, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [r for r in rope.values() if isinstance(r, dict)]
