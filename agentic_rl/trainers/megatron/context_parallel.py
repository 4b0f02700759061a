"""Context parallelism over a forest, by exchanging heads as in Ulysses (arXiv 2309.14509).

Of n ranks, each takes every n-th token, which also shares out the action tokens evenly. For
attention alone, each takes all the tokens and an n-th of the heads, so the forest stays whole.
"""

import math
from dataclasses import dataclass

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup

from agentic_rl.batching.forest import Forest
from agentic_rl.core.segments import Segments
from agentic_rl.devices.attention import forest_attention


@dataclass(frozen=True)
class ForestPart:
    """One rank's tokens of a forest."""

    forest: Forest  # with the segments of the whole
    actions: Tensor  # which of the whole's action tokens it predicts
    whole_actions: int
    group: ProcessGroup

    @classmethod
    def of(cls, whole: Forest, group: ProcessGroup) -> "ForestPart":
        rank, size = group.rank(), group.size()
        actions = torch.from_numpy((whole.predictors.numpy() % size == rank).nonzero()[0])
        forest = Forest(
            whole.tokens[rank::size].contiguous(),
            whole.positions[rank::size].contiguous(),
            whole.segments,
            whole.predictors[actions] // size,
            whole.targets[actions],
            whole.routes and whole.routes.of_tokens(slice(rank, None, size)),
        )
        return cls(forest, actions, len(whole.targets), group)

    def to(self, device: torch.device) -> "ForestPart":
        forest, actions = self.forest.to(device), self.actions.to(device)
        return ForestPart(forest, actions, self.whole_actions, self.group)

    def joined(self, values: Tensor) -> Tensor:
        """[the whole's action tokens, ...] from every rank's own, as a loss may read neighbours.

        Every rank then computes the same loss, and takes its own tokens' part of the gradient.
        """
        if self.group.size() == 1:
            return values
        whole = values.new_zeros(self.whole_actions, *values.shape[1:])
        whole = whole.index_copy(0, self.actions, values)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(whole, self.group)


def attention_across_ranks(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, group: ProcessGroup
) -> Tensor:
    """Inputs and result are [this rank's tokens, heads, head size]."""
    if group.size() == 1:
        return forest_attention(query, key, value, segments, scale)
    # With more ranks than key-value heads, several ranks need the same one.
    if (copies := group.size() // math.gcd(group.size(), key.shape[1])) > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    q, k, v = (_to_own_heads(x, group) for x in (query, key, value))
    return _to_own_tokens(forest_attention(q, k, v, segments, scale), group)


def _to_own_heads(x: Tensor, group: ProcessGroup) -> Tensor:
    """[tokens / n, heads, size] to [tokens, heads / n, size]."""
    return _exchange(x.unflatten(1, (group.size(), -1)), group).flatten(0, 1)


def _to_own_tokens(x: Tensor, group: ProcessGroup) -> Tensor:
    """[tokens, heads / n, size] to [tokens / n, heads, size]."""
    return _exchange(x.unflatten(0, (-1, group.size())), group).flatten(1, 2)


def _exchange(x: Tensor, group: ProcessGroup) -> Tensor:
    """Sends `x[:, r]` to rank r, and puts what that rank sent in its place."""
    return tensor_parallel.all_to_all(group, x.transpose(0, 1)).transpose(0, 1)
