"""Methods that need no group and no critic."""

from dataclasses import dataclass

import torch
from torch import Tensor

from agentic_rl.algorithms.advantages import centred, gae
from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import Roles
from agentic_rl.core.rewards import rewards_differ
from agentic_rl.methods.base import Experience, GradientMethod


class Reinforce(GradientMethod):
    """The reward is the advantage."""

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        return experience.on_tokens(experience.rewards), {}


@dataclass(kw_only=True)
class ReinforcePlusPlus(GradientMethod):
    """Returns, standardised over all of a step's tokens (arXiv 2501.03262)."""

    gamma: float = 1.0
    group_baseline: bool = False

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        if self.group_baseline:
            returns = experience.on_tokens(experience.by_group(centred))
        else:  # GAE with no values and a lambda of 1 is the discounted return
            zeros = torch.zeros(len(experience.batch.columns.episode))
            columns = experience.with_columns(old_values=zeros).batch.columns
            returns = gae(
                columns, experience.rewards, self.gamma, torch.ones_like(experience.rewards)
            )
        if not rewards_differ([returns.min().item(), returns.max().item()]):
            return 0 * returns, {}
        returns = returns.double()  # the square of a large reward overflows float32
        return (returns - returns.mean()) / (returns.var() + 1e-8).sqrt(), {}
