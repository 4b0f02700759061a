"""AgentOPSD: GRPO's advantage, shared among turns as a hinted policy would (arXiv 2608.05987)."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from agentic_rl.algorithms.advantages import centred
from agentic_rl.algorithms.distillation import Hint, teachers_gain
from agentic_rl.algorithms.experience import Experience
from agentic_rl.algorithms.method import GradientMethod
from agentic_rl.core.algorithm import Metrics
from agentic_rl.core.episode import Group
from agentic_rl.core.errors import UserError
from agentic_rl.core.model import Roles

_EPS = 1e-4


@dataclass(frozen=True)
class TurnCredit:
    decay: float = 0.95
    mix: float = 0.5
    bound: float = 0.2

    def __call__(self, advantage: float, prior: float, evidence: list[float]) -> Tensor:
        """A turn counts for more if it moved the belief in success the way that things ended."""
        carried = accumulate(evidence, lambda so_far, new: self.decay * so_far + new, initial=0.0)
        start = torch.tensor(prior, dtype=torch.float64).logit(_EPS)
        beliefs = (start + torch.tensor(list(carried), dtype=torch.float64)).sigmoid()
        shifts = beliefs.diff() * ((advantage > 0) - (advantage < 0))
        scores = (shifts - shifts.mean()) / (shifts.std(correction=0) + _EPS)
        return advantage * (1 + self.mix * self.bound * scores.clamp(-1, 1))


@dataclass(kw_only=True)
class AgentOpsd(GradientMethod):
    hint: Hint
    credit: TurnCredit

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        gains = await teachers_gain(experience, roles.policy, self.hint, roles)
        columns = experience.batch.columns
        advantages = experience.by_group(_standardised)
        priors = [_success_rate(group) for group in experience.groups for _ in group.episodes]
        lengths = columns.episode.bincount().tolist()
        # Numbered without the untrained turns, which would count as turns without evidence.
        turns = (own.unique(return_inverse=True)[1] for own in columns.turn.split(lengths))
        episodes = zip(advantages, priors, turns, gains.split(lengths), strict=True)
        parts = [
            self.credit(float(advantage), float(prior), turn.bincount(gain).tolist())[turn]
            for advantage, prior, turn, gain in episodes
        ]
        return torch.cat(parts), {"distillation/kl": -float(gains.mean())}


def _standardised(rewards: list[float]) -> list[float]:
    scale = float(torch.tensor(rewards, dtype=torch.float64).std(correction=0)) + _EPS
    return [advantage / scale for advantage in centred(rewards)]


def _success_rate(group: Group) -> float:
    """By the agent's own rewards, before any penalty."""
    if not -_EPS <= min(group.rewards) <= max(group.rewards) <= 1 + _EPS:
        raise UserError(f"agent_opsd needs rewards from 0 to 1, and a group has {group.rewards}")
    return sum(group.rewards) / len(group.rewards)
