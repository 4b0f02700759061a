"""The two parts of DAPO that are not settings of the loss (arXiv 2503.14476)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from agentic_rl.core.episode import Episode, Group
from agentic_rl.core.rewards import rewards_differ


def is_mixed(group: Group) -> bool:
    """By the agent's own rewards: a penalty would make any group seem so."""
    return rewards_differ(group.rewards)


@dataclass(frozen=True)
class OverlongPenalty:
    """From 0 to -1, as an episode's longest trained reply runs through its last `tokens`."""

    tokens: int
    limit: int

    def of(self, episodes: list[Episode]) -> Tensor:
        replies = ([len(t.sampled_ids) for t in e.turns if t.train] for e in episodes)
        lengths = torch.tensor(list(map(max, replies)))
        return -((lengths - self.limit + self.tokens).double() / self.tokens).clamp(0, 1)
