"""A method with a critic, a teacher, and a column of its own that its loss reads."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from agentic_rl import Experience, GradientMethod, ModelSpec


@dataclass(kw_only=True)
class TaughtActorCritic(GradientMethod):
    """The critic is the baseline, and tokens that the teacher finds likely are imitated too."""

    default_keys = {"loss": f"{__file__}:loss"}

    imitation: float = 0.1

    @classmethod
    def models(cls, config: Any) -> dict[str, ModelSpec]:
        critic = ModelSpec(trains=True, is_critic=True)
        teacher = config.distillation.teacher_spec()
        return super().models(config) | {"critic": critic, "teacher": teacher}

    async def add_columns(self, experience: Experience, roles: Any) -> dict[str, Tensor]:
        values = (await roles["critic"].score(experience.batch)).outputs.values
        taught = (await roles["teacher"].score(experience.batch)).outputs.logprobs
        returns = experience.on_tokens(experience.rewards)
        return {"old_values": values, "returns": returns, "pull": self.imitation * taught.exp()}

    async def estimate(self, experience: Experience, roles: Any) -> tuple[Tensor, dict]:
        columns = experience.batch.columns
        return columns.returns - columns.old_values, {"own/pull": float(columns.pull.mean())}

    async def update_others(self, experience: Experience, roles: Any) -> dict:
        return await self.update_critic(experience, roles, "critic")


def loss(outputs: Any, columns: Any) -> Tensor:
    return -(columns.advantages + columns.pull) * outputs.logprobs
