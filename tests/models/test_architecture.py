import pytest
from transformers import AutoConfig

from agentic_rl.errors import UserError
from agentic_rl.models.registry import read_architecture

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("gpt2", {}, "holds a gpt2 model; supported: llama"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding-window"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, "attention_bias and mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"rope_parameters": DYNAMIC}, "dynamic RoPE"),
        ("glm4_moe", {"norm_topk_prob": False}, "not normalised"),
        ("deepseek_v3", {"topk_group": 2}, "two experts for each chosen group"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(tmp_path, model_type, fields, message):
    AutoConfig.for_model(model_type, **fields).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        read_architecture(tmp_path)
