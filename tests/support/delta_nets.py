"""Tiny random Qwen3.5 and Qwen3-Next models, whose recurrent states remember hundreds of tokens."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.tiny import OTHERS, VOCABULARY, make_tokenizer

IMAGE, VIDEO, VISION_START, VISION_END = range(320, 324)
_ROPE = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5}
_TEXT = OTHERS["qwen3.5"] | {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_value_head_dim": 12,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
    # A random net's output can be near zero, where the usual 1e-6 lets its norm magnify rounding:
    # transformers' own gradients are then 1e-3 from those in float64.
    "rms_norm_eps": 1e-3,
    "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
_EXPERTS = _TEXT | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
_DENSE, _MOE = _TEXT | {"intermediate_size": 48}, _EXPERTS | {"model_type": "qwen3_5_moe_text"}
_SEEING = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 32,
        "num_position_embeddings": 16,
    },
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}
DELTA_NETS = {
    "qwen3_5_text": _DENSE,
    "qwen3_5_moe_text": _MOE,
    "qwen3_5": _SEEING
    | {"text_config": _DENSE | {"tie_word_embeddings": True}, "tie_word_embeddings": True},
    "qwen3_5_moe": _SEEING | {"text_config": _MOE},
    "qwen3_next": _EXPERTS | {"rope_parameters": _ROPE},
}


def _auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def save_delta_net(folder, kind, seed=0):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**copy.deepcopy(DELTA_NETS[kind]) | {"model_type": kind})
    model = _auto_class(config).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float(parameter.mean()) if "norm" in name else 0.0, 0.2)
            if name.endswith("A_log"):
                parameter.sub_(torch.linspace(1, 7, len(parameter)))
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_plain(folder):
    auto = _auto_class(AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
