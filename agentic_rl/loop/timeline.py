"""When each part of a step ran, by the driver's clock."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any

FORMAT_VERSION = 1
_MOST_ENTRIES = 32  # in any list of a saved timeline, however many groups the step has


class Timeline:
    """One step's spans, and the times at which groups finished, in seconds from its start."""

    def __init__(self, started: float = 0.0) -> None:
        self._started = started
        self._edges: dict[str, list[float]] = defaultdict(list)  # starts and ends by turns
        self._groups = 0
        self._finished: list[float] = []
        self._later: int | None = None
        self._later_finished: list[float] = []

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self._edges[name] += start, self._now()

    @asynccontextmanager
    async def span_on(
        self, devices: AbstractAsyncContextManager[None], name: str
    ) -> AsyncIterator[None]:
        """A span inside `devices`. The wait to get them is a span of its own, `handover`."""
        asked = self._now()
        async with devices:
            self._edges["handover"] += asked, self._now()
            with self.span(name):
                yield

    def group_finished(self) -> None:
        self._finished.append(self._now())

    def sampled(self, groups: int, admitted: Sequence[asyncio.Future[Any]] | None) -> None:
        """Notes that the step has its groups. Any of `admitted` that go on are for later steps."""
        self._groups = groups
        if admitted is not None:
            later = [group for group in admitted if not group.done()]
            self._later = len(later)
            for group in later:
                group.add_done_callback(lambda _: self._later_finished.append(self._now()))

    def as_json(self) -> dict[str, Any]:
        later = {"count": self._later, "finished": _counts(self._later_finished)}
        return {
            "format_version": FORMAT_VERSION,
            "seconds": round(self._now(), 4),
            "spans": {name: _spans(edges) for name, edges in self._edges.items()},
            "totals": {
                name: round(sum(edges[1::2]) - sum(edges[::2]), 4)
                for name, edges in self._edges.items()
            },
            "groups": {"count": self._groups, "finished": _counts(self._finished)},
            "later_groups": None if self._later is None else later,
        }

    def _now(self) -> float:
        return asyncio.get_running_loop().time() - self._started


def _spans(edges: list[float]) -> list[tuple[float, float]]:
    """Pairs of a start and an end. If they are too many, the shortest spans and gaps are lost."""
    edges = [round(edge, 4) for edge in edges]
    while len(edges) > 2 * _MOST_ENTRIES:
        shortest = min(range(len(edges) - 1), key=lambda n: edges[n + 1] - edges[n])
        del edges[shortest : shortest + 2]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _counts(times: list[float]) -> list[tuple[float, int]]:
    """Pairs of a time and how many of `times` have come by then. The last is always among them."""
    counts = range(len(times), 0, -max(1, math.ceil(len(times) / _MOST_ENTRIES)))
    return [(round(times[count - 1], 4), count) for count in reversed(counts)]
