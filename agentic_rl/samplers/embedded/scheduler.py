"""Which requests a pass reads, and the cache slots that their prefixes share."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from agentic_rl.core.sampling import SampleRequest
from agentic_rl.samplers.reply import GrowingReply, ReplyRules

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


class Capacity(NamedTuple):
    cache_tokens: int | None = None  # None fits them to the device
    step_tokens: int = 1024  # read in one forward pass
    max_running: int = 256


class Generation(GrowingReply):
    def __init__(self, request: SampleRequest, rules: ReplyRules) -> None:
        super().__init__(request, rules)
        self.slots: list[int] = []  # in the cache, for the tokens read so far
        self.root = ROOT  # of the cache's tree that those are in
        self.images, self.banned = request.images, rules.banned
        self._seed, self.known_routes = request.seed, request.known_routes
        self.is_seen: Tensor | None = None  # of each id, for the repetition penalty
        self.seen_tokens = 0  # how many of its tokens that holds

    def noise(self, size: int) -> NDArray[np.float64]:
        """Gumbel noise for the next token, the same whichever engine drew the earlier ones."""
        bits = np.random.PCG64(self._seed).advance(len(self.logprobs) * size)
        return np.random.Generator(bits).gumbel(size=size)

    @property
    def is_read(self) -> bool:
        """Whether the model has seen every token, so that the next one can be chosen."""
        return len(self.slots) == len(self.tokens)


@dataclass(frozen=True)
class Chunk:
    """The last `length` tokens that a generation has slots for, which nobody has computed yet."""

    generation: Generation
    length: int

    @property
    def positions(self) -> range:
        return range(len(self.generation.slots) - self.length, len(self.generation.slots))


class Scheduler:
    """Starts a generation only when its longest outcome fits, so none is ever pre-empted."""

    def __init__(self, cache_tokens: int, step_tokens: int, max_running: int) -> None:
        self.running: list[Generation] = []
        self._waiting: deque[Generation] = deque()
        self._cache = PrefixCache(cache_tokens)
        self._step_tokens = step_tokens
        self._max_running = max_running

    def add(self, generation: Generation) -> None:
        self._waiting.insert(0 if generation.urgent else len(self._waiting), generation)

    def remove(self, generation: Generation) -> None:
        if generation in self.running:
            self.running.remove(generation)
            self._cache.unpin(generation.slots)
        else:
            self._waiting.remove(generation)

    def next_chunks(self) -> list[Chunk]:
        """The chunks to read next. They must share a pass: later ones may rest on earlier ones."""
        chunks = []
        budget = self._step_tokens
        index = 0
        while budget and (index < len(self.running) or self._start_next()):
            generation = self.running[index]
            if length := self._read(generation, budget):
                chunks.append(Chunk(generation, length))
                budget -= length
            index += 1
        return chunks

    def _start_next(self) -> bool:
        if not self._waiting or len(self.running) >= self._max_running:
            return False
        generation = self._waiting[0]
        cached = self._cache.match(generation.root, generation.tokens)
        needed = generation.max_length - len(cached) + len(self._cache.unpinned(cached))
        promised = sum(other.max_length - len(other.slots) for other in self.running)
        if self._cache.pinned + promised + needed > self._cache.capacity:
            return False
        self.running.append(self._waiting.popleft())
        return True

    def _read(self, generation: Generation, budget: int) -> int:
        """Give slots to unread tokens, and return how many of those slots are new."""
        slots, tokens = generation.slots, generation.tokens
        cached = self._cache.match(slots[-1] if slots else generation.root, tokens[len(slots) :])
        self._cache.pin(cached)
        slots += cached
        fresh = tokens[len(slots) : len(slots) + budget]
        slots += self._cache.insert(slots[-1] if slots else generation.root, fresh)
        return len(fresh)
