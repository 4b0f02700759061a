"""Token sequences that are stored as paths in a tree, so that a shared beginning is held once."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Branch:
    """Tokens that follow the first `start` tokens of the path through `parent`."""

    parent: "Branch | None" = field(repr=False)
    start: int
    ids: NDArray[np.int32]


class Prefix(NamedTuple):
    """The first `length` tokens of the path through `branch`, which holds the last of them."""

    branch: Branch
    length: int

    def cut(self, length: int) -> "Prefix":
        """Its first `length` tokens."""
        branch = self.branch
        while branch.parent and branch.start >= length:
            branch = branch.parent
        return Prefix(branch, length)

    def ids(self, start: int = 0) -> Indices:
        """Its tokens from position `start` on."""
        parts: list[NDArray[np.integer[Any]]] = [np.empty(0, np.int64)]
        branch, stop = self
        while branch.parent and stop > start:
            parts.append(branch.ids[max(0, start - branch.start) : stop - branch.start])
            branch, stop = branch.parent, branch.start
        return np.concatenate(parts[::-1])

    def shared_length(self, other: "Prefix") -> int:
        """How many tokens both begin with. Both must be from one tree."""
        (first, first_stop), (second, second_stop) = self, other
        while first is not second:
            if first.parent and first.start >= second.start:
                first, first_stop = first.parent, first.start
            else:
                assert second.parent
                second, second_stop = second.parent, second.start
        return min(first_stop, second_stop)


class PrefixTree:
    """A trie in which adding tokens costs as much as those tokens, whatever comes before them."""

    def __init__(self) -> None:
        self.empty = Prefix(Branch(None, 0, np.empty(0, np.int32)), 0)
        self._children: dict[tuple[Branch, int, int], Branch] = {}  # by position and first token

    def follow(self, prefix: Prefix, tokens: ArrayLike) -> Prefix:
        """The prefix with as many of the tokens as the tree already has after it."""
        (branch, length), ids = prefix, np.asarray(tokens, np.int32)
        while len(ids):
            if same := common_length(branch.ids[length - branch.start :], ids):
                length, ids = length + same, ids[same:]
            elif child := self._children.get((branch, length, int(ids[0]))):
                branch = child
            else:
                break
        return Prefix(branch, length)

    def extend(self, prefix: Prefix, tokens: ArrayLike) -> Prefix:
        ids = np.asarray(tokens, np.int32)
        branch, length = found = self.follow(prefix, ids)
        if not len(new := ids[length - prefix.length :]):
            return found
        child = self._children[branch, length, int(new[0])] = Branch(branch, length, new.copy())
        return Prefix(child, length + len(new))


def common_length(one: NDArray[Any], other: NDArray[Any]) -> int:
    """How many ids both begin with. It compares ever longer chunks, so a short match is cheap."""
    start, most = 0, min(len(one), len(other))
    while start < most:
        stop = min(8 * start + 512, most)
        if len(differing := (one[start:stop] != other[start:stop]).nonzero()[0]):
            return start + int(differing[0])
        start = stop
    return most
