"""Covers every segment's scores on its ancestors with a few rounds of unmasked blocks.

The ancestors form trees of stretches, cut wherever a segment branches off. A round takes one block
from each tree: the keys from the root to the tree's centroid, for all the queries at or below the
centroid. Removing the centroids leaves trees of at most half the weight for the next round. So n
segments need at most log2(n) + 2 rounds, and replies to one prompt need one.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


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
