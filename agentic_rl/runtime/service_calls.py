"""An episode's calls to shared services: the model, graders, sandboxes and tool servers.

How long they take depends on the load, and whether they work on luck, so neither may shape a
reward. Graders and tools find their episode by a context variable, which follows tasks and
`asyncio.to_thread`.
"""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from time import monotonic
from typing import Any, TypeVar

from agentic_rl.runtime.stopwatch import Stopwatch

# Each later call counts as a second, whatever it took. So an endless agent ends, at any load.
FREE_CALLS = 500
LEAST_WAIT_S, MOST_WAIT_S = 0.01, 1.0  # between looks at a deadline that calls move

_Error = TypeVar("_Error", bound=BaseException)


class ServiceCalls:
    """The waits and the first outage of one episode, or of a plugin's batch of `episodes`."""

    def __init__(self, episodes: int = 1) -> None:
        self.waiting = Stopwatch()  # runs once for each call, until its answer
        self.outage: BaseException | None = None
        self._episodes = episodes

    @property
    def excused_s(self) -> float:
        """The seconds to add to the deadline that `agent.timeout_s` sets."""
        return self.waiting.seconds - max(0, self.waiting.starts / self._episodes - FREE_CALLS)

    async def wait_for(self, work: asyncio.Future[Any], timeout_s: float) -> bool:
        """Returns whether the work has ended in that time, which stands still during its calls."""
        deadline = monotonic() + timeout_s
        while not work.done() and (left := deadline + self.excused_s - monotonic()) > 0:
            await asyncio.wait([work], timeout=min(max(left, LEAST_WAIT_S), MOST_WAIT_S))
        return work.done()

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Have `waiting` and `noted_outage` report here, also in the tasks that are started."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[ServiceCalls] = ContextVar("service_calls")


def waiting() -> AbstractContextManager[None]:
    """Stop the current episode's clock, for a call that has a time limit of its own."""
    calls = _CURRENT.get(None)
    return calls.waiting.running() if calls else nullcontext()


def noted_outage(error: _Error) -> _Error:
    """Return the error, which now fails the current episode even if the agent catches it.

    A `UserError`, such as a bad key, stops the run instead.
    """
    if calls := _CURRENT.get(None):
        calls.outage = calls.outage or error
    return error
