"""Which cache slot holds which token: a trie, so that equal prefixes get equal slots."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

ROOT = -1  # any other negative number is the root of a separate tree


class PrefixCache:
    """A slot is pinned while a sequence uses it, and kept afterwards until room is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pinned = 0
        self._child: dict[tuple[int, int], int] = {}  # (parent slot, token) -> slot
        self._edge: dict[int, tuple[int, int]] = {}  # the reverse
        self._idle: OrderedDict[int, None] = OrderedDict()  # unpinned, in order of eviction
        self._users = np.zeros(capacity, np.int32)
        self._never_used = 0

    def match(self, parent: int, tokens: Sequence[int]) -> list[int]:
        """The slots of as many of `tokens` as already follow `parent`."""
        slots = []
        for token in tokens:
            if (slot := self._child.get((parent, token))) is None:
                break
            slots.append(parent := slot)
        return slots

    def insert(self, parent: int, tokens: Sequence[int]) -> list[int]:
        """New pinned slots for tokens after the pinned `parent`. The caller must fill them."""
        slots = []
        for token in tokens:
            slot = self._vacant_slot()
            self._child[parent, token] = slot
            self._edge[slot] = (parent, token)
            slots.append(parent := slot)
        self._users[slots] = 1
        self.pinned += len(slots)
        return slots

    def pin(self, path: list[int]) -> None:
        for slot in self.unpinned(path):
            del self._idle[slot]
            self.pinned += 1
        self._users[path] += 1

    def unpin(self, path: list[int]) -> None:
        self._users[path] -= 1
        # Deepest first, so that no slot is evicted while it has children.
        for slot in reversed(self.unpinned(path)):
            self._idle[slot] = None
            self.pinned -= 1

    def unpinned(self, path: list[int]) -> list[int]:
        return [path[index] for index in np.flatnonzero(self._users[path] == 0)]

    def _vacant_slot(self) -> int:
        if self._never_used < self.capacity:
            self._never_used += 1
            return self._never_used - 1
        slot, _ = self._idle.popitem(last=False)
        del self._child[self._edge[slot]]
        return slot
