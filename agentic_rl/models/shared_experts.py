"""The feed-forward layers that DeepSeek-V3 introduced, and other families took over."""

from typing import Any

from agentic_rl.models.family import EXPERT_BIAS, ModelFamily, Module


class SharedExpertsFamily(ModelFamily):
    """After a few dense layers, each token gets the shared experts and some routed ones.

    The router's scores are sigmoids. A bias for each expert shifts the choice, but not the weights.
    """

    @property
    def dense_layers(self) -> int:
        return int(self.config.first_k_dense_replace)

    @property
    def shared_width(self) -> int:
        return int(self.config.moe_intermediate_size * self.config.n_shared_experts)

    def unsupported_features(self) -> dict[str, object]:
        config, chosen = self.config, self.config.num_experts_per_tok
        # Megatron ranks a group by as many experts as it would give, and transformers by two.
        is_ranked_otherwise = self._limits_groups and chosen // config.topk_group != 2
        return super().unsupported_features() | {
            "expert weights that are not normalised": not config.norm_topk_prob or chosen == 1,
            "other than two experts for each chosen group": is_ranked_otherwise,
            "no shared expert": not config.n_shared_experts,
        }

    def mcore_config(self) -> dict[str, Any]:
        config = self.config
        groups = {
            "moe_router_num_groups": config.n_group,
            "moe_router_group_topk": config.topk_group,
        }
        return super().mcore_config() | {
            **(groups if self._limits_groups else {}),
            "moe_router_score_function": "sigmoid",
            "moe_router_topk_scaling_factor": config.routed_scaling_factor,
            "moe_router_enable_expert_bias": True,
            "moe_router_bias_update_rate": 0.0,  # a moving bias would change routes between passes
        }

    def stored_name(self, name: str) -> str:
        return name.replace(f"gate.{EXPERT_BIAS}", "gate.e_score_correction_bias")

    @property
    def _limits_groups(self) -> bool:
        return bool(self.config.topk_group < self.config.n_group)

    def _router(self) -> Module:
        return super()._router()._replace(kinds=("weight", EXPERT_BIAS))
