"""Mixtral as a model family of one's own. Name it as `model.families: mixtral.py:Mixtral`."""

from typing import Any

from agentic_rl import ModelFamily

_STORED_AS = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class Mixtral(ModelFamily):
    model_type = "mixtral"

    def unsupported_features(self) -> dict[str, object]:
        return super().unsupported_features() | {"a sliding window": self.config.sliding_window}

    def mcore_config(self) -> dict[str, Any]:
        """The weights of a token's chosen experts add up to 1."""
        return super().mcore_config() | {"moe_router_pre_softmax": False}

    def stored_name(self, name: str) -> str:
        for usual, own in _STORED_AS.items():
            name = name.replace(usual, own)
        return name
