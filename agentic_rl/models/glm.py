"""GLM-4.5, with GLM-4.5-Air and the later models of the same architecture."""

from agentic_rl.models.architecture import head_size
from agentic_rl.models.shared_experts import SharedExpertsFamily


class Glm4Moe(SharedExpertsFamily):
    model_type = "glm4_moe"

    @property
    def has_qkv_bias(self) -> bool:  # type: ignore[override]
        return bool(self.config.attention_bias)

    @property
    def has_qk_norm(self) -> bool:  # type: ignore[override]
        return bool(self.config.use_qk_norm)

    @property
    def rotary_size(self) -> int:
        share = self.config.rope_parameters.get("partial_rotary_factor", 1.0)
        return int(head_size(self.config) * share)

    def unsupported_features(self) -> dict[str, object]:
        """Unlike Llama's, its `attention_bias` leaves the output's projection without one."""
        return super().unsupported_features() | {"attention_bias": False}
