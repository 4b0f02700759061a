"""PPO with a critic, with VAPO's decoupled and length-adaptive lambda (arXiv 2504.05118)."""

from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from agentic_rl.algorithms.advantages import gae
from agentic_rl.algorithms.critic import CriticUpdates
from agentic_rl.core.batch import Columns
from agentic_rl.core.episode import Group
from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import Roles
from agentic_rl.core.rewards import rewards_differ
from agentic_rl.methods.base import Experience, GradientMethod


@dataclass(kw_only=True)
class Ppo(GradientMethod):
    critic_updates: CriticUpdates
    gamma: float = 1.0
    policy_lambda: float = 0.95
    critic_lambda: float = 1.0
    adaptive_lambda_alpha: float | None = None

    async def add_columns(self, experience: Experience, roles: Roles) -> dict[str, Tensor]:
        assert roles.critic
        values = (await roles.critic.score(experience.batch)).outputs.values
        batch, rewards = experience.batch.with_columns(old_values=values), experience.rewards
        lambdas = torch.full_like(rewards, self.critic_lambda)
        returns = values + gae(batch.columns, rewards, self.gamma, lambdas)
        return {"old_values": values, "returns": returns}

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        batch, rewards = experience.batch, experience.rewards
        raw = gae(batch.columns, rewards, self.gamma, self._policy_lambdas(batch.columns)).double()
        advantages = (raw - raw.mean()) / (raw.std(correction=0) + 1e-8)
        return advantages * experience.on_tokens(_has_signal(experience)), {}

    async def update_others(self, experience: Experience, roles: Roles) -> Metrics:
        assert roles.critic
        return await self.critic_updates.run(experience.batch, roles.critic)

    def _policy_lambdas(self, columns: Columns) -> Tensor:
        lengths = columns.episode.bincount()
        if self.adaptive_lambda_alpha is None:
            return torch.full(lengths.shape, self.policy_lambda)
        return (1 - 1 / (self.adaptive_lambda_alpha * lengths)).clamp(0, 1)


def _has_signal(experience: Experience) -> Tensor:
    """False where a group's rewards are all equal: its advantages are only the critic's errors."""
    differ = experience.by_group(lambda rewards: [rewards_differ(rewards)] * len(rewards)).bool()
    return differ | torch.tensor([_differs(g) for g in experience.groups for _ in g.episodes])


def _differs(group: Group) -> bool:
    """In when its rewards were earned. A lone episode has only the critic to be measured by."""
    earned = ([turn.reward for turn in episode.turns] for episode in group.graded)
    by_turn = zip_longest(*earned, fillvalue=0.0)
    return any(map(rewards_differ, by_turn)) or len(group.episodes) == 1
