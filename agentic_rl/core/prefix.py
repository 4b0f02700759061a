"""Token sequences that are stored as paths in a tree, so that a shared beginning is held once."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


def common_length(one: NDArray[Any], other: NDArray[Any]) -> int:
    """How many ids both begin with. It compares ever longer chunks, so a short match is cheap."""
    start, most = 0, min(len(one), len(other))
    while start < most:
        stop = min(8 * start + 512, most)
        if len(differing := (one[start:stop] != other[start:stop]).nonzero()[0]):
            return start + int(differing[0])
        start = stop
    return most
