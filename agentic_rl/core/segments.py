"""The layout that lets attention run over sequences that share prefixes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    """A part of the scores: a segment's on its own keys, or a rectangle with nothing masked."""

    queries: slice
    keys: Tensor
    is_causal: bool


@dataclass(frozen=True)
class Segments:
    """A run of tokens cut into segments, each continuing a path through the earlier ones.

    A segment's keys are its ancestors' tokens followed by its own, so attention within it is
    causal and aligned at the bottom right.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor  # every segment's keys in turn, as positions in the run of tokens

    @classmethod
    def of_forest(cls, lengths: list[int], starts: list[int]) -> "Segments":
        """Segment i continues the first `starts[i]` tokens of the previous segment's path."""
        paths = [torch.arange(0)]
        for start, own in zip(starts, torch.arange(sum(lengths)).split(lengths), strict=True):
            paths.append(torch.cat([paths[-1][:start], own]))
        return cls(lengths, list(map(len, paths[1:])), torch.cat(paths))

    def to(self, device: torch.device) -> "Segments":
        return replace(self, key_index=self.key_index.to(device))

    @cached_property
    def blocks(self) -> list[Block]:
        """The causal ones come first. Neighbours have one block for the ancestors they share."""
        queries = [slice(*ends) for ends in pairwise([0, *accumulate(self.query_lengths)])]
        paths = list(zip(self.key_index.split(self.key_lengths), self.query_lengths, strict=True))
        own = (Block(rows, path[-n:], True) for rows, (path, n) in zip(queries, paths, strict=True))
        ancestors = [path[:-length] for path, length in paths]
        return [*own, *_inherited(ancestors, [rows.stop for rows in queries])]


def _inherited(ancestors: list[Tensor], stops: list[int]) -> Iterator[Block]:
    """A block for each stretch of ancestors, over all the neighbouring segments that have it.

    The stretches on the current path form a stack. Where the next path turns off, those beyond
    that depth end, and their blocks are complete.
    """
    stretches: list[tuple[int, int]] = []  # the depth at which each begins, and its first query
    before = nothing = ancestors[0][:0]
    for path, query in zip([*ancestors, nothing], [0, *stops], strict=True):
        kept, end = _common_length(before, path), len(before)
        while end > kept:
            depth, first = stretches[-1]
            yield Block(slice(first, query), before[max(depth, kept) : end], False)
            if depth >= kept:
                stretches.pop()
            end = depth
        if len(path) > kept:
            stretches.append((kept, query))
        before = path


def _common_length(first: Tensor, second: Tensor) -> int:
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())
