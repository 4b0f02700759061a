"""DeepSeek-V3, with DeepSeek-R1 and the other models of the same architecture."""

import math
from typing import Any

from agentic_rl.models.architecture import head_size
from agentic_rl.models.family import COLUMNS, ROWS, WHOLE, Module
from agentic_rl.models.shared_experts import SharedExpertsFamily


class DeepseekV3(SharedExpertsFamily):
    model_type = "deepseek_v3"
    has_latent_attention = True

    @property
    def rotary_size(self) -> int:
        return int(self.config.qk_rope_head_dim)

    def unsupported_features(self) -> dict[str, object]:
        config = self.config
        return super().unsupported_features() | {
            "grouped key-value heads": config.num_key_value_heads != config.num_attention_heads,
            "values that are wider than its keys": config.v_head_dim > head_size(config),
        }

    def mcore_config(self) -> dict[str, Any]:
        """Its YaRN also scales the part of a score that has no position in it."""
        rope, scale = self.config.rope_parameters, head_size(self.config) ** -0.5
        if rope["rope_type"] != "default" and (strength := rope.get("mscale_all_dim")):
            scale *= (1 + 0.1 * strength * math.log(max(rope["factor"], 1))) ** 2
        return super().mcore_config() | {"softmax_scale": scale}

    def _attention(self) -> dict[str, Module]:
        config, hidden, heads = (
            self.config,
            self.config.hidden_size,
            self.config.num_attention_heads,
        )
        queries, values = heads * head_size(config), heads * config.v_head_dim
        q_rank, kv_rank = config.q_lora_rank, config.kv_lora_rank
        latent, expanded = kv_rank + self.rotary_size, heads * config.qk_nope_head_dim + values
        modules: list[tuple[str, int | None, str, tuple[int, ...]]] = [
            ("linear_q_down_proj", WHOLE, "q_a_proj", (q_rank, hidden)),
            ("q_layernorm", WHOLE, "q_a_layernorm", (q_rank,)),
            ("linear_q_up_proj", ROWS, "q_b_proj", (queries, q_rank)),
        ]
        if q_rank is None:
            modules = [("linear_q_proj", ROWS, "q_proj", (queries, hidden))]
        modules += [
            ("linear_kv_down_proj", WHOLE, "kv_a_proj_with_mqa", (latent, hidden)),
            ("kv_layernorm", WHOLE, "kv_a_layernorm", (kv_rank,)),
            ("linear_kv_up_proj", ROWS, "kv_b_proj", (expanded, kv_rank)),
            ("linear_proj", COLUMNS, "o_proj", (hidden, values)),
        ]
        return {
            f"self_attention.{ours}": Module(split, {f"self_attn.{theirs}": shape})
            for ours, split, theirs, shape in modules
        }
