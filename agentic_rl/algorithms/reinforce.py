"""REINFORCE with no baseline, for episodes that have no group: the reward is the advantage."""

from dataclasses import dataclass

import torch
from torch import Tensor

from agentic_rl.algorithms.method import GradientMethod
from agentic_rl.core.algorithm import Metrics
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import Group
from agentic_rl.core.model import Roles


@dataclass
class Reinforce(GradientMethod):
    async def estimate(
        self, batch: Batch, groups: list[Group], roles: Roles
    ) -> tuple[Tensor, Metrics]:
        rewards = [reward for group in groups for reward in group.rewards]
        return torch.tensor(rewards, dtype=torch.float)[batch.columns.episode], {}
