"""The layout that lets attention run over sequences that share prefixes.

A segment attends causally to its own tokens, and fully to its ancestors'. These scores are cut
into blocks, and the blocks are grouped into rounds, each of which suits one variable-length call.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentic_rl.core.ancestors import Block, Segment, ancestor_rounds
from agentic_rl.core.prefix import Indices, common_length


@dataclass(frozen=True)
class Packed:
    """The queries or the keys of several blocks, laid end to end."""

    tokens: Indices  # their places in the input, on the host
    lengths: list[int]
    index: slice | Tensor  # the same places: a slice if they are consecutive, which needs no copy
    offsets: Tensor  # [blocks + 1] int32: where each block begins, and the last ends

    @classmethod
    def of(cls, blocks: Sequence[Sequence[range]], slots: Indices | None = None) -> "Packed":
        """With `slots`, the ranges are places in it."""
        tokens = np.concatenate([np.arange(r.start, r.stop) for ranges in blocks for r in ranges])
        tokens = tokens if slots is None else slots[tokens]
        lengths = [sum(map(len, ranges)) for ranges in blocks]
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(tokens, lengths, _as_slice(tokens) or torch.from_numpy(tokens), offsets)

    def to(self, device: torch.device) -> "Packed":
        index = self.index if isinstance(self.index, slice) else self.index.to(device)
        return replace(self, index=index, offsets=self.offsets.to(device))

    def split(self, bounds: list[int]) -> Iterator["Packed"]:
        """The blocks between each two `bounds`. Nothing passes between host and device."""
        places = [0, *accumulate(self.lengths)]
        for first, stop in pairwise(bounds):
            begin, end = places[first], places[stop]
            if isinstance(index := self.index, slice):
                index = slice(index.start + begin, index.start + end)
            else:
                index = _as_slice(self.tokens[begin:end]) or index[begin:end]
            offsets = self.offsets[first : stop + 1] - begin
            yield Packed(self.tokens[begin:end], self.lengths[first:stop], index, offsets)


def _as_slice(tokens: Indices) -> slice | None:
    first, stop = int(tokens[0]), int(tokens[-1]) + 1
    is_consecutive = stop - first == len(tokens) and (np.diff(tokens) == 1).all()
    return slice(first, stop) if is_consecutive else None


class Limits(NamedTuple):
    """The most that one call of a kernel takes."""

    blocks: int
    tokens: float = math.inf
    padding: float = math.inf  # the blocks times the longest, as a multiple of the round's tokens


class Round(NamedTuple):
    """Blocks of scores that have no query in common, nor, in a forest, any key."""

    queries: Packed
    keys: Packed
    is_causal: bool

    def split(self, limits: Limits) -> list["Round"]:
        sizes = list(map(max, self.queries.lengths, self.keys.lengths))
        most_padded = limits.padding * sum(sizes)
        bounds, tokens, longest = [0], 0, 0
        for number, size in enumerate(sizes):
            blocks, tokens, longest = number + 1 - bounds[-1], tokens + size, max(longest, size)
            if number and (
                blocks > limits.blocks or tokens > limits.tokens or blocks * longest > most_padded
            ):
                bounds.append(number)
                tokens = longest = size
        bounds.append(len(sizes))
        parts = zip(self.queries.split(bounds), self.keys.split(bounds), strict=True)
        return [Round(queries, keys, self.is_causal) for queries, keys in parts]


class Segments:
    """A run of tokens cut into segments, each of which continues a path of earlier tokens.

    Segment i has `lengths[i]` tokens and `starts[i]` ancestors. The first round is the causal one.
    This is no dataclass, as FSDP2 would then rebuild it for every layer.
    """

    def __init__(self, lengths: list[int], starts: list[int], rounds: list[Round]) -> None:
        self.lengths, self.starts, self.rounds = lengths, starts, rounds
        self._calls: dict[Limits, list[Round]] = {}

    @classmethod
    def of_forest(cls, lengths: list[int], starts: list[int]) -> "Segments":
        """Segment i continues the first `starts[i]` tokens of the previous segment's path."""
        spans = (range(*ends) for ends in pairwise([0, *accumulate(lengths)]))
        segments = [Segment(start, span, span) for start, span in zip(starts, spans, strict=True)]
        return cls(lengths, starts, _rounds(segments))

    @classmethod
    def of_cache(cls, lengths: list[int], paths: Sequence[Indices]) -> "Segments":
        """Segment i's keys are in the cache slots `paths[i]`, which end with its own tokens'."""
        starts = [len(path) - length for path, length in zip(paths, lengths, strict=True)]
        segments, key, query = [], 0, 0
        for before, path, start in zip([paths[0][:0], *paths], paths, starts, strict=False):
            shared = common_length(before, path[:start])
            own, queries = (
                range(key + start, key + len(path)),
                range(query, query + len(path) - start),
            )
            segments.append(Segment(shared, range(key + shared, own.start), range(0)))
            segments.append(Segment(start, own, queries))
            key, query = own.stop, queries.stop
        return cls(lengths, starts, _rounds(segments, np.concatenate(paths)))

    def to(self, device: torch.device) -> "Segments":
        rounds = [Round(q.to(device), k.to(device), is_causal) for q, k, is_causal in self.rounds]
        return Segments(self.lengths, self.starts, rounds)

    def calls(self, limits: Limits) -> list[Round]:
        """The rounds, split to fit a kernel. All layers use the same answer."""
        if limits not in self._calls:
            self._calls[limits] = [call for whole in self.rounds for call in whole.split(limits)]
        return self._calls[limits]


def _rounds(segments: list[Segment], slots: Indices | None = None) -> list[Round]:
    own = [Block([segment.queries], [segment.keys]) for segment in segments if segment.queries]
    return [
        Round(
            Packed.of([block.queries for block in blocks]),
            Packed.of([block.keys for block in blocks], slots),
            is_causal=blocks is own,
        )
        for blocks in (own, *ancestor_rounds(segments))
    ]
