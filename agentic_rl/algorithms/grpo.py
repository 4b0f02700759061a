"""GRPO: each episode is measured against the others on the same task (arXiv 2402.03300)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from agentic_rl.algorithms.advantages import group_advantages
from agentic_rl.algorithms.method import GradientMethod
from agentic_rl.core.algorithm import Metrics
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import Group
from agentic_rl.core.model import Roles


@dataclass(kw_only=True)
class Grpo(GradientMethod):
    divide_by_std: bool = True

    async def estimate(
        self, batch: Batch, groups: list[Group], roles: Roles
    ) -> tuple[Tensor, Metrics]:
        advantages = [
            advantage
            for group in groups
            for advantage in group_advantages(group.rewards, divide_by_std=self.divide_by_std)
        ]
        return torch.tensor(advantages)[batch.columns.episode], {}
