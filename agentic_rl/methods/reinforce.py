"""REINFORCE and REINFORCE++, which need no critic."""

import torch
from torch import Tensor

from agentic_rl.algorithms.advantages import centred, gae
from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import Roles
from agentic_rl.core.rewards import rewards_differ
from agentic_rl.methods.base import Experience, GradientMethod


class Reinforce(GradientMethod):
    """The reward is the advantage."""

    can_serve = is_groupwise = True

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        return experience.on_tokens(experience.rewards), {}


class ReinforcePlusPlus(GradientMethod):
    """Returns, standardised over all of a role's tokens in the step (arXiv 2501.03262)."""

    can_serve = True
    default_keys = {"kl_in": "reward"}
    used_keys = ("algorithm.gamma",)

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        # GAE with no values and a lambda of 1 is the discounted return.
        columns, rewards = experience.batch.columns, experience.rewards
        columns |= {"old_values": torch.zeros(len(columns.episode))}
        returns = gae(columns, rewards, self.config.algorithm.gamma, torch.ones_like(rewards))
        return experience.by_role(_whitened, returns), {}


class ReinforcePlusPlusBaseline(GradientMethod):
    needs_groups = True

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        return experience.by_role(_whitened, experience.on_tokens(experience.by_group(centred))), {}


def _whitened(returns: Tensor) -> Tensor:
    if not rewards_differ([returns.min().item(), returns.max().item()]):
        return 0 * returns
    returns = returns.double()  # the square of a large reward overflows float32
    return (returns - returns.mean()) / (returns.var() + 1e-8).sqrt()
