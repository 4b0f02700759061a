"""The layout that lets attention run over sequences that share prefixes.

The ancestors form trees of stretches, cut wherever a segment branches off. A round takes one block
from each tree: the keys from the root to the tree's centroid, for all the queries at or below the
centroid. Removing the centroids leaves trees of at most half the weight for the next round. So n
segments need at most log2(n) + 2 rounds, and replies to one prompt need one.

A segment attends causally to its own tokens, and fully to its ancestors'. These scores are cut
into blocks, and the blocks are grouped into rounds, each of which suits one variable-length call.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentic_rl.core.prefix import Indices, common_length


class Segment(NamedTuple):
    """Tokens that continue the first `start` tokens of the previous segment's path."""

    start: int
    keys: range  # after those of all earlier segments
    queries: range  # empty for tokens that are only read


class Block(NamedTuple):
    queries: list[range]
    keys: list[range]


@dataclass(eq=False)
class _Stretch:
    keys: range
    parent: "_Stretch | None"
    queries: list[range]  # of the segments that begin at its end
    weight: int = 0


def ancestor_rounds(segments: list[Segment]) -> Iterator[list[Block]]:
    """The blocks of each round. No query and no key is in two blocks of a round."""
    stretches = _stretches(segments)
    for tree in _trees(stretches):
        # Half the weight goes by keys, so that a long prompt is read once for all its queries.
        # The other half goes by count, which bounds the rounds whatever the lengths.
        keys = sum(len(stretch.keys) for stretch in tree)
        for stretch in tree:
            stretch.weight = len(stretch.keys) * len(tree) + keys
    while stretches:
        centroids = dict(map(_centroid_block, _trees(stretches)))
        if blocks := [block for block in centroids.values() if block.queries]:
            yield sorted(blocks, key=lambda block: block.queries[0].start)
        stretches = [stretch for stretch in stretches if stretch not in centroids]


def _stretches(segments: list[Segment]) -> list[_Stretch]:
    """Parents come before their children."""
    path: list[Segment] = []
    forks: dict[Segment, dict[int, list[Segment]]] = defaultdict(lambda: defaultdict(list))
    for segment in segments:
        if segment.start > (path[-1].start + len(path[-1].keys) if path else 0):
            raise ValueError(f"{segment} starts beyond the end of the path before it")
        while path and path[-1].start >= segment.start:
            path.pop()
        if path:
            forks[path[-1]][segment.start - path[-1].start].append(segment)
        path.append(segment)

    stretches: list[_Stretch] = []
    parents: dict[Segment, _Stretch] = {}
    for segment in segments:
        parent, begin = parents.get(segment), 0
        for end, children in sorted(forks.get(segment, {}).items()):
            queries = [child.queries for child in children if child.queries]
            parent, begin = _Stretch(segment.keys[begin:end], parent, queries), end
            parents.update(dict.fromkeys(children, parent))
            stretches.append(parent)
    return stretches


def _trees(stretches: list[_Stretch]) -> list[list[_Stretch]]:
    """A stretch whose parent is not among these is a root."""
    trees: list[list[_Stretch]] = []
    tree_of: dict[_Stretch | None, list[_Stretch]] = {}
    for stretch in stretches:
        tree = tree_of[stretch] = tree_of.get(stretch.parent, [])
        if not tree:
            trees.append(tree)
        tree.append(stretch)
    return trees


def _centroid_block(tree: list[_Stretch]) -> tuple[_Stretch, Block]:
    """The centroid is the deepest stretch that, with all below it, has over half the weight."""
    weights: dict[_Stretch | None, int] = {stretch: stretch.weight for stretch in tree}
    for stretch in reversed(tree[1:]):
        weights[stretch.parent] += weights[stretch]
    path = [stretch for stretch in tree if 2 * weights[stretch] > weights[tree[0]]]
    below = {path[-1]}
    for stretch in tree:
        if stretch.parent in below:
            below.add(stretch)
    queries = sorted((span for s in below for span in s.queries), key=lambda span: span.start)
    return path[-1], Block(queries, [stretch.keys for stretch in path])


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
