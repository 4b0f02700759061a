"""Seeded draws for a whole batch at once, in place of an engine's own.

A token is found by descending a tree over the vocabulary, with a Gumbel-max choice among each
node's children by their total probability. That is exact, and needs so little noise that the host
can hash it from each request's seed and position.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_CHILDREN = 64
_STRIDE = np.uint64(0x9E3779B97F4A7C15)  # with the constants of `_mixed`, SplitMix64's


def draw(
    probs: Tensor, seeds: Sequence[int], positions: Sequence[int], *, pins: bool = False
) -> Tensor:
    """Returns a token for each row of [requests, vocabulary]."""
    levels = [_in_nodes(probs)]
    while levels[0].shape[1] > 1:
        levels.insert(0, _in_nodes(levels[0].sum(2)))
    noise = _exponential(seeds, positions, len(levels) * _CHILDREN)
    noise = (noise.pin_memory() if pins else noise).to(probs.device, non_blocking=pins)
    chosen = probs.new_zeros((len(probs), 1, 1), dtype=torch.long)
    for level, own_noise in zip(levels, noise[:, None].split(_CHILDREN, 2), strict=True):
        children = level.gather(1, chosen.expand(-1, 1, _CHILDREN))
        chosen = chosen * _CHILDREN + (children / own_noise).argmax(2, keepdim=True)
    return chosen.view(-1)


def penalize_repeats_(scores: Tensor, is_seen: Tensor, penalty: float) -> None:
    """Lowers the logits of the tokens that were seen, in place, as transformers and vLLM do."""
    scores.copy_(torch.where(scores > 0, scores / penalty, scores * penalty).where(is_seen, scores))


def _in_nodes(masses: Tensor) -> Tensor:
    """From [rows, n] to [rows, nodes, children]."""
    missing = -masses.shape[1] % _CHILDREN
    return (pad(masses, (0, missing)) if missing else masses).unflatten(1, (-1, _CHILDREN))


def _exponential(seeds: Sequence[int], positions: Sequence[int], count: int) -> Tensor:
    """Returns [rows, count] of noise, all of it finite and above zero."""
    starts = np.array(positions, np.uint64)[:, None] * np.uint64(count)
    steps = starts + np.arange(1, count + 1, dtype=np.uint64)
    bits = _mixed(_mixed(np.array(seeds, np.uint64))[:, None] + steps * _STRIDE)
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2**52
    return torch.from_numpy(-np.log(uniform).astype(np.float32))


def _mixed(bits: np.ndarray) -> np.ndarray:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
