"""PPO with a critic, with VAPO's decoupled and length-adaptive lambda (arXiv 2504.05118)."""

from itertools import zip_longest

import torch
from torch import Tensor

from agentic_rl.algorithms.advantages import gae
from agentic_rl.config.schema import Config
from agentic_rl.core.batch import Columns
from agentic_rl.core.episode import Group
from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import Roles
from agentic_rl.core.rewards import rewards_differ
from agentic_rl.methods.base import Experience, GradientMethod
from agentic_rl.models.config import ModelSpec

_CRITIC = "critic"


class Ppo(GradientMethod):
    can_serve = True
    used_keys = ("algorithm.gamma", "algorithm.gae_lambda", "algorithm.adaptive_lambda_alpha")

    @classmethod
    def models(cls, config: Config) -> dict[str, ModelSpec]:
        return super().models(config) | {_CRITIC: ModelSpec(trains=True, is_critic=True)}

    async def add_columns(self, experience: Experience, roles: Roles) -> dict[str, Tensor]:
        values = (await roles[_CRITIC].score(experience.batch)).outputs.values
        batch, rewards = experience.batch.with_columns(old_values=values), experience.rewards
        lambdas = torch.full_like(rewards, self.config.critic.gae_lambda)
        returns = values + gae(batch.columns, rewards, self.config.algorithm.gamma, lambdas)
        return {"old_values": values, "returns": returns}

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        columns, gamma = experience.batch.columns, self.config.algorithm.gamma
        raw = gae(columns, experience.rewards, gamma, self._policy_lambdas(columns)).double()
        advantages = experience.by_role(_whitened, raw)
        return advantages * experience.on_tokens(_has_signal(experience)), {}

    async def update_others(self, experience: Experience, roles: Roles) -> Metrics:
        return await self.update_critic(experience, roles, _CRITIC)

    def _policy_lambdas(self, columns: Columns) -> Tensor:
        lengths, keys = columns.episode.bincount(), self.config.algorithm
        if keys.adaptive_lambda_alpha is None:
            return torch.full(lengths.shape, keys.gae_lambda)
        return (1 - 1 / (keys.adaptive_lambda_alpha * lengths)).clamp(0, 1)


def _whitened(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)


def _has_signal(experience: Experience) -> Tensor:
    """False where a group's rewards are all equal: its advantages are only the critic's errors."""
    differ = experience.by_group(lambda rewards: [rewards_differ(rewards)] * len(rewards)).bool()
    return differ | torch.tensor([_differs(g) for g in experience.groups for _ in g.episodes])


def _differs(group: Group) -> bool:
    """Whether its episodes differ in when their rewards were earned.

    A lone episode has only the critic to be measured by.
    """
    roles = group.trained_roles
    earned = ([t.reward for t in episode.turns if t.role in roles] for episode in group.graded)
    by_turn = zip_longest(*earned, fillvalue=0.0)
    return any(map(rewards_differ, by_turn)) or len(group.episodes) == 1
