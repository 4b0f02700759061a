"""Which Hugging Face models can be trained, and the facts about one that every part needs."""

from pathlib import Path

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as _CAUSAL
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as _SEEING,
)

from agentic_rl.errors import UserError

_SCORING_HEADS = ("Classification", "RewardModel", "QuestionAnswering")


def read_any_config(folder: Path) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # a bad value may raise anything, in a config class's own code
        raise UserError(f"{folder / 'config.json'} cannot be read: {error}") from error


def read_config(folder: Path) -> PreTrainedConfig:
    """Returns the config of any language model."""
    config = read_any_config(folder)
    if config.is_encoder_decoder or not (config.model_type in _CAUSAL or has_vision(config)):
        raise UserError(
            f"{folder} holds a {config.model_type} model, which is no causal language model"
        )
    if config.model_type == "mllama":  # a rank without an image would skip layers, and hang FSDP
        raise UserError(f"{folder} uses cross-attention, which cannot be trained here")
    if any(getattr(c, "quantization_config", None) for c in (config, config.get_text_config())):
        raise UserError(f"{folder} uses quantized weights, which cannot be trained here")
    if heads := [name for name in config.architectures or () if name.endswith(_SCORING_HEADS)]:
        raise UserError(f"{folder} holds a {heads[0]}, which scores text and writes none")
    if getattr(config, "transformers_weights", None):
        raise UserError(
            f"{folder / 'config.json'} names its weights in transformers_weights, which only "
            "transformers reads; save the model again with save_pretrained"
        )
    return config


def has_vision(config: PreTrainedConfig) -> bool:
    return config.model_type in _SEEING and hasattr(config, "vision_config")


def reshapes_logits(config: PreTrainedConfig) -> bool:
    names = ("final_logit_softcapping", "logit_scale", "logits_scaling")
    return any(getattr(config, name, None) not in (None, 1) for name in names)


def media_token_ids(config: PreTrainedConfig) -> frozenset[int]:
    ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "boi"))
    return frozenset(id for id in ids if id is not None)


def head_size(config: PreTrainedConfig) -> int:
    """Returns the size of a head's queries and keys.

    With latent attention, `head_dim` is only their rotary part.
    """
    size = _first_of(config, "qk_head_dim", "head_dim")
    return size or int(config.hidden_size // config.num_attention_heads)


def expert_count(config: PreTrainedConfig) -> int:
    """Returns the number of experts in a layer, which is 0 in a dense model."""
    return _first_of(config, "num_experts", "n_routed_experts", "num_local_experts")


def active_expert_count(config: PreTrainedConfig) -> int:
    """How many of a layer's experts each token uses."""
    return _first_of(config, "num_experts_per_tok", "top_k_experts")


def _first_of(config: PreTrainedConfig, *keys: str) -> int:
    """Families name the same size differently. 0 if the config has none of these."""
    return next(filter(None, (getattr(config, key, 0) for key in keys)), 0)


def feed_forward_width(config: PreTrainedConfig) -> int:
    """Returns the hidden width of the dense block, or of one expert."""
    of_expert = expert_count(config) and _first_of(config, "moe_intermediate_size")
    return of_expert or config.intermediate_size
