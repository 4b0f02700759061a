"""The time during which at least one of several things is going on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic


class Stopwatch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.starts = 0  # how many things have begun
        self._users = 0
        self._since = 0.0  # when their number last changed
        self._before_s = 0.0  # counted until then

    @property
    def seconds(self) -> float:
        with self._lock:
            return self._before_s + (monotonic() - self._since if self._users else 0.0)

    def add(self, seconds: float) -> None:
        with self._lock:
            self._before_s += seconds

    @contextmanager
    def running(self) -> Iterator[None]:
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            now = monotonic()
            if self._users:
                self._before_s += now - self._since
            self._users += change
            self.starts += change > 0
            self._since = now
