"""From rewards to advantages: within a group, or over tokens with GAE."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from agentic_rl.core.batch import Columns
from agentic_rl.core.episode import Episode
from agentic_rl.core.rewards import rewards_differ
from agentic_rl.errors import UserError


def centred(rewards: list[float]) -> list[float]:
    if not rewards_differ(rewards):
        return [0.0] * len(rewards)  # exactly: a mean's rounding error must not pass for a signal
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def standardised(rewards: list[float]) -> list[float]:
    scale = statistics.stdev(rewards) + 1e-6 if len(rewards) > 1 else 1.0
    return [advantage / scale for advantage in centred(rewards)]


def leave_one_out(rewards: list[float]) -> list[float]:
    """Returns each reward less the mean of the others."""
    return [advantage * len(rewards) / max(1, len(rewards) - 1) for advantage in centred(rewards)]


def gae(columns: Columns, rewards: Tensor, gamma: float, lambdas: Tensor) -> Tensor:
    """`rewards` and `lambdas` have one value for each episode.

    What no turn is credited with follows the last token.
    Only action tokens are numbered, so a tool's output neither discounts nor breaks the chain.
    """
    # A forked episode's rows need not be in the order in which its turns were sampled.
    order = (columns.episode * (columns.turn.max() + 1) + columns.turn).argsort(stable=True)
    episode, values = columns.episode[order], columns.old_values[order].double()
    is_last = torch.cat([episode[1:] != episode[:-1], torch.tensor([True])])
    early = columns.token_rewards[order].double()
    rest = rewards - episode.bincount(early, len(rewards))
    deltas = early + torch.where(is_last, rest[episode], gamma * values.roll(-1)) - values
    decays = torch.where(is_last, 0.0, gamma * lambdas[episode].double())
    return discounted_sums(deltas, decays)[order.argsort()].float()


def discounted_sums(terms: Tensor, decays: Tensor) -> Tensor:
    """Solves s[j] = terms[j] + decays[j] * s[j + 1], doubling the reach in each round."""
    sums, decays, reach = terms.clone(), decays.clone(), 1
    while decays.any():
        sums[:-reach] += decays[:-reach] * sums[reach:]
        decays[:-reach] = decays[:-reach] * decays[reach:]
        reach *= 2
    return sums


def overlong_penalties(episodes: list[Episode], tokens: int, limit: int) -> Tensor:
    """Returns [episodes]: 0 to -1, as the longest trained reply runs through its last `tokens`."""
    replies = ([len(t.sampled_ids) for t in e.turns if t.train] for e in episodes)
    lengths = torch.tensor(list(map(max, replies)))
    return -((lengths - limit + tokens).double() / tokens).clamp(0, 1)


@dataclass(frozen=True)
class CustomAdvantage:
    function: Callable[[list[float]], Sequence[float]]

    def __call__(self, rewards: list[float]) -> list[float]:
        advantages = list(map(float, self.function(list(rewards))))
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise UserError(
                f"algorithm.advantage must give a finite number for each reward; for {rewards} it "
                f"gave {advantages}"
            )
        return advantages
