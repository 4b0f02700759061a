"""Building a tree of prefixes, walking it, and flattening it to send it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agentic_rl.core.batch import Row
from agentic_rl.core.image import Image
from agentic_rl.core.prefix import Branch, Indices, Prefix, common_length


class PrefixTree:
    """A trie in which adding tokens costs as much as those tokens, whatever comes before them."""

    def __init__(self) -> None:
        self.empty = Prefix(Branch(None, 0, np.empty(0, np.int32)), 0)
        self._children: dict[tuple[Branch, int, int], Branch] = {}  # by position and first token

    def extend(self, prefix: Prefix, tokens: ArrayLike) -> Prefix:
        (branch, length), ids = prefix, np.asarray(tokens, np.int32)
        while len(ids):
            if same := common_length(branch.ids[length - branch.start :], ids):
                length, ids = length + same, ids[same:]
                continue
            key = branch, length, int(ids[0])
            if key not in self._children:
                self._children[key] = Branch(branch, length, ids.copy())
                return Prefix(self._children[key], length + len(ids))
            branch = self._children[key]
        return Prefix(branch, length)


def depth_first_order(prefixes: Sequence[Prefix]) -> list[int]:
    """An order in which no earlier prefix shares more with each than the one just before it."""
    # On each branch: the prefixes that end there and the branches that leave it, with positions.
    below: dict[Branch | None, list[tuple[int, int | Branch]]] = {None: []}
    for number, prefix in enumerate(prefixes):
        branch: Branch | None = prefix.branch
        entry: tuple[int, int | Branch] = prefix.length, number
        while branch and branch not in below:
            below[branch] = [entry]
            entry, branch = (branch.start, branch), branch.parent
        below[branch].append(entry)
    order, stack = [], [item for _, item in below[None]]
    while stack:
        if isinstance(item := stack.pop(), int):
            order.append(item)
        else:
            stack += [inner for _, inner in sorted(below[item], key=lambda e: e[0])[::-1]]
    return order


@dataclass(frozen=True)
class PackedRows:
    """Rows as a few flat arrays. Each holds only what it does not share with the row before."""

    ids: NDArray[np.int32]
    actions: Indices
    shared: Indices  # this and the rest have a value for each row
    lengths: Indices
    action_counts: Indices
    images: list[tuple[Image, ...]]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "PackedRows":
        paths, nothing = [row.path for row in rows], np.empty(0, np.int64)
        shared = [0, *(a.shared_length(b) for a, b in pairwise(paths))][: len(rows)]
        return cls(
            np.concatenate([nothing, *map(Prefix.ids, paths, shared)]).astype(np.int32),
            np.concatenate([nothing, *(row.actions for row in rows)]),
            np.array(shared, np.int64),
            np.array([path.length for path in paths], np.int64),
            np.array([len(row.actions) for row in rows], np.int64),
            [row.images for row in rows],
        )

    def unpacked(self) -> list[Row]:
        tree = PrefixTree()
        rows, path = [], tree.empty
        own = np.split(self.ids, (self.lengths - self.shared).cumsum())
        actions = np.split(self.actions, self.action_counts.cumsum())
        for number, shared in enumerate(self.shared.tolist()):
            path = tree.extend(path.cut(shared), own[number])
            rows.append(Row(path, actions[number], self.images[number]))
        return rows
