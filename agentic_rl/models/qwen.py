"""Qwen2 and Qwen2.5, Qwen3, and Qwen3 with experts."""

from typing import Any

from agentic_rl.models.family import ModelFamily


class Qwen2(ModelFamily):
    model_type = "qwen2"
    has_qkv_bias = True


class Qwen3(ModelFamily):
    model_type = "qwen3"
    has_qk_norm = True


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"

    def unsupported_features(self) -> dict[str, object]:
        has_dense = self.config.mlp_only_layers or self.config.decoder_sparse_step != 1
        return super().unsupported_features() | {
            "a sliding window": self.config.sliding_window,
            "dense layers among its experts": has_dense,
        }

    def mcore_config(self) -> dict[str, Any]:
        return super().mcore_config() | {"moe_router_pre_softmax": not self.config.norm_topk_prob}
