"""Counting live memory, operators, collectives and host reads."""

import math
import weakref
from collections import Counter

import torch
from torch import UntypedStorage

from agentic_rl.trainers.dry_run.job import CannotRunDryError, Usage

_MOST_OPERATORS = 4_000_000  # in a phase; they take some minutes


class Memory:
    """The bytes of the storages that are alive in one place."""

    def __init__(self) -> None:
        self.live = self.peak = 0
        self.limit: float = math.inf
        self._sizes: dict[int, int] = {}
        self._watches: dict[int, weakref.ref[UntypedStorage]] = {}

    def note(self, storage: UntypedStorage) -> None:
        """Call it for a storage that may be new, or may have changed its size."""
        key, size = id(storage), storage.nbytes()
        if key not in self._watches:
            self._watches[key] = weakref.ref(storage, lambda _: self._forget(key))
        self.live += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.live)
        if self.live > self.limit:
            raise torch.OutOfMemoryError(f"tensors take over {self.limit / 2**30:.1f} GiB")

    def _forget(self, key: int) -> None:
        del self._watches[key]
        self.live -= self._sizes.pop(key)


class Ledger:
    """Meta tensors are on the device, and CPU tensors on the host."""

    def __init__(self) -> None:
        self.device, self.host = Memory(), Memory()
        self.start_phase()

    def note(self, storage: UntypedStorage) -> None:
        (self.device if storage.device.type == "meta" else self.host).note(storage)

    def count_operator(self, name: str) -> None:
        self.operators[name] += 1
        self._operator_count += 1
        if self._operator_count > _MOST_OPERATORS:  # a recurrent layer may loop over the tokens
            raise CannotRunDryError(f"a step takes over {_MOST_OPERATORS:,} operators")

    def start_phase(self) -> None:
        self.device.peak, self.host.peak = self.device.live, self.host.live
        self.operators: Counter[str] = Counter()
        self.collectives: Counter[str] = Counter()
        self.host_reads = self._operator_count = 0

    def usage(self) -> Usage:
        """What was used since the phase started."""
        counts = self.operators.copy(), self.collectives.copy()
        return Usage(self.device.peak, self.host.peak, *counts, self.host_reads)
