"""When a call may start: within the limits that the user set, and those that 429s reveal."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from agentic_rl.core.section import Auto, Positive, Resume, Section, Size, UnusedIf
from agentic_rl.runtime.workers import share_of_run

WINDOW_S = 60.0


class ApiConfig(Section):
    """The config's `api` section."""

    marks = (Resume.OPERATIONAL, UnusedIf("calls_an_api", False, because="the model is not remote"))

    max_concurrency: Size = 16
    requests_per_minute: Size | None = None
    tokens_per_minute: Size | None = None
    timeout_s: Positive | Auto = "auto"
    max_attempts: Size = 10

    def of_this_worker(self) -> "ApiConfig":
        """Its share of the limits, as each rollout worker paces its own calls."""
        limits = {"max_concurrency", "requests_per_minute", "tokens_per_minute"}
        given = self.model_dump(include=limits, exclude_none=True)
        return self.model_copy(update={key: share_of_run(limit) for key, limit in given.items()})


@dataclass
class Ticket:
    started: float
    tokens: int  # the most that the call can use, until it is known what it did


class Pacer:
    """Decides when calls start, on one event loop.

    A 429 halves the calls at once, and each round of successes adds one.
    """

    def __init__(self, limits: ApiConfig) -> None:
        self.concurrency = float(limits.max_concurrency)
        self._limits = limits
        self._running = 0
        self._recent: deque[Ticket] = deque()
        self._last_cut = self._paused_until = -math.inf
        self._queue, self._changed = asyncio.Lock(), asyncio.Event()

    async def start(self, tokens: int) -> Ticket:
        async with self._queue:  # in order of arrival
            while (wait_s := self._wait_s(tokens)) > 0:
                self._changed.clear()
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), min(wait_s, WINDOW_S))
            self._running += 1
            self._recent.append(ticket := Ticket(monotonic(), tokens))
            return ticket

    def succeeded(self, ticket: Ticket, tokens: int) -> None:
        ticket.tokens = tokens or ticket.tokens
        self.concurrency = min(
            self.concurrency + 1 / self.concurrency, self._limits.max_concurrency
        )

    def throttled(self, ticket: Ticket, pause_s: float) -> None:
        """Notes a 429. A call that started before the last cut does not cause another."""
        ticket.tokens, now = 0, monotonic()
        self._paused_until = max(self._paused_until, now + pause_s)
        if ticket.started > self._last_cut:
            self.concurrency = max(1.0, min(self.concurrency, self._running) / 2)
            self._last_cut = now

    def end(self) -> None:
        self._running -= 1
        self._changed.set()

    def _wait_s(self, tokens: int) -> float:
        now, limits = monotonic(), self._limits
        while self._recent and self._recent[0].started <= now - WINDOW_S:
            self._recent.popleft()
        if self._running >= int(self.concurrency):
            return math.inf
        is_spent = len(self._recent) >= (limits.requests_per_minute or math.inf) or (
            limits.tokens_per_minute
            and tokens + sum(ticket.tokens for ticket in self._recent) > limits.tokens_per_minute
        )
        # A call that is too large for a whole minute goes alone.
        room_at = self._recent[0].started + WINDOW_S if is_spent and self._recent else now
        return max(room_at, self._paused_until) - now
