"""The defaults that each method's name stands for. A key that the user gives replaces them."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "dr_grpo": {"divide_by_std": False, "aggregation": "seq-mean-token-sum-norm"},
    "gspo": {
        "loss": "gspo",
        "aggregation": "seq-mean-token-mean",
        "clip_low": 3e-4,
        "clip_high": 4e-4,
    },
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 3.0},
    "dapo": {"clip_high": 0.28, "max_draws": 3, "overlong_share": 0.2},
    "reinforce_pp": {"kl_in": "reward"},
    "sft": {"loss": "cross_entropy"},
    "opd": {"loss": "importance_sampling"},
    "opsd": {"loss": "importance_sampling"},
    "agent_opsd": {"clip_high": 0.24},
    "tempo": {"loss": "importance_sampling"},
}
GRPO_FAMILY = ("grpo", "dr_grpo", "gspo", "cispo", "dapo")
NEED_GROUPS = (*GRPO_FAMILY, "rloo", "reinforce_pp_baseline", "agent_opsd", "tempo")
NEED_HINTS = ("opsd", "agent_opsd")
