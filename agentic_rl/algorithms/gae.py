"""Generalised advantage estimation over an episode's action tokens (arXiv 1506.02438)."""

import torch
from torch import Tensor

from agentic_rl.core.batch import Columns


def gae(columns: Columns, rewards: Tensor, gamma: float, lambdas: Tensor) -> Tensor:
    """`rewards` and `lambdas` have one value for each episode.

    What no turn is credited with follows the last token.
    Only action tokens are numbered, so a tool's output neither discounts nor breaks the chain.
    """
    assert columns.old_values is not None
    # A forked episode's rows need not be in the order in which its turns were sampled.
    order = (columns.episode * (columns.turn.max() + 1) + columns.turn).argsort(stable=True)
    episode, values = columns.episode[order], columns.old_values[order].double()
    is_last = torch.cat([episode[1:] != episode[:-1], torch.tensor([True])])
    early = 0 * values if columns.token_rewards is None else columns.token_rewards[order].double()
    rest = rewards - episode.bincount(early, len(rewards))
    deltas = early + torch.where(is_last, rest[episode], gamma * values.roll(-1)) - values
    decays = torch.where(is_last, 0.0, gamma * lambdas[episode].double())
    return _discounted_sums(deltas, decays)[order.argsort()].float()


def _discounted_sums(terms: Tensor, decays: Tensor) -> Tensor:
    """Solves s[j] = terms[j] + decays[j] * s[j + 1], doubling the reach in each round."""
    sums, decays, reach = terms.clone(), decays.clone(), 1
    while decays.any():
        sums[:-reach] += decays[:-reach] * sums[reach:]
        decays[:-reach] = decays[:-reach] * decays[reach:]
        reach *= 2
    return sums
