"""PPO with a critic, with VAPO's decoupled and length-adaptive lambda (arXiv 2504.05118)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from agentic_rl.algorithms.critic import CriticUpdates
from agentic_rl.algorithms.gae import gae
from agentic_rl.algorithms.method import GradientMethod
from agentic_rl.core.algorithm import Metrics
from agentic_rl.core.batch import Batch, Columns
from agentic_rl.core.episode import Group
from agentic_rl.core.model import Roles


@dataclass(kw_only=True)
class Ppo(GradientMethod):
    critic_updates: CriticUpdates
    gamma: float = 1.0
    policy_lambda: float = 0.95
    critic_lambda: float = 1.0
    adaptive_lambda_alpha: float | None = None

    async def estimate(
        self, batch: Batch, groups: list[Group], roles: Roles
    ) -> tuple[Tensor, Metrics]:
        assert roles.critic
        values = (await roles.critic.score(batch)).outputs.values
        batch = batch.with_columns(old_values=values)
        rewards = torch.tensor([reward for group in groups for reward in group.rewards])
        lambdas = torch.full_like(rewards, self.critic_lambda)
        returns = values + gae(batch.columns, rewards, self.gamma, lambdas)
        metrics = await self.critic_updates.run(batch.with_columns(returns=returns), roles.critic)
        raw = gae(batch.columns, rewards, self.gamma, self._policy_lambdas(batch.columns))
        advantages = (raw - raw.mean()) / (raw.std(correction=0) + 1e-8)
        return advantages * _has_signal(groups)[batch.columns.episode], metrics

    def _policy_lambdas(self, columns: Columns) -> Tensor:
        lengths = columns.episode.bincount()
        if self.adaptive_lambda_alpha is None:
            return torch.full(lengths.shape, self.policy_lambda)
        return (1 - 1 / (self.adaptive_lambda_alpha * lengths)).clamp(0, 1)


def _has_signal(groups: list[Group]) -> Tensor:
    """False where a group's rewards are all equal: its advantages are only the critic's errors."""
    return torch.tensor([_differs(group) for group in groups for _ in group.graded])


def _differs(group: Group) -> bool:
    earned = {tuple((n, t.reward) for n, t in enumerate(e.turns) if t.reward) for e in group.graded}
    return len(set(group.rewards)) > 1 or len(earned) > 1 or len(group.episodes) == 1
