"""Choosing an engine for each request, by load and by where its prefix is cached."""

import asyncio
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

_SLACK = 1.25  # a prefix is worth this much more than an even share of the requests
_MOST_PREFIXES = 2**18
# A reply that has taken this long is likely to outlast reading its prompt again elsewhere.
_WORTH_MOVING_S = 20.0


class Ticket(NamedTuple):
    """Names a request, and the process that sent it."""

    caller: str  # the same for a process that replaces another
    process: int
    number: int


class Claim(NamedTuple):
    """What routing knows of a request."""

    group: int
    episode: int
    tokens: int  # that it has so far
    is_moving: bool = False  # an engine has handed it over


class _Load:
    """The requests that one engine has."""

    def __init__(self) -> None:
        self.requests: dict[Ticket, tuple[int, float]] = {}  # its tokens when it came, and when
        self._tokens, self._times_s = 0, 0.0  # their sums

    def add(self, ticket: Ticket, tokens: int, now: float) -> None:
        self.requests[ticket] = tokens, now
        self._tokens, self._times_s = self._tokens + tokens, self._times_s + now

    def remove(self, ticket: Ticket) -> float:
        """Returns when it came."""
        tokens, since = self.requests.pop(ticket)
        self._tokens -= tokens
        self._times_s = self._times_s - since if self.requests else 0.0
        return since

    def tokens(self, now: float, rate: float) -> float:
        """Estimates the tokens in the engine's cache, if each reply grows by `rate` a second.

        Every pass reads them all.
        """
        return self._tokens + rate * (len(self.requests) * now - self._times_s)


class LoadBalancer:
    """Requests wait here and not in an engine, so the first engine with room takes the next one.

    `episodes` is how many a step has. A group stays on one engine only up to its even
    share of those, so that a few groups still fill many engines.
    """

    def __init__(self, engines: int, max_running: int, episodes: int) -> None:
        self._max_running, self._episodes = max_running, episodes
        self._clock = asyncio.get_running_loop().time
        self._loads = [_Load() for _ in range(engines)]
        self._serving = set(range(engines))
        self._granted: dict[Ticket, int] = {}
        self._waiting: OrderedDict[Ticket, tuple[Claim, asyncio.Future[int]]] = OrderedDict()
        self._cached_on: OrderedDict[tuple[int, ...], int] = OrderedDict()
        self._processes: dict[str, int] = {}
        self._sampled, self._sampling_s = 0, 1e-9  # of the replies that have ended

    async def acquire(self, ticket: Ticket, claim: Claim) -> int:
        """Returns the engine for a request. One that was handed over goes before the others."""
        if self._processes.get(ticket.caller) != ticket.process:
            self._replace_caller(ticket)
        engine: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiting[ticket] = claim, engine
        self._waiting.move_to_end(ticket, last=not claim.is_moving)
        self._grant()
        return await engine

    def release(self, ticket: Ticket, sampled: int = 0) -> None:
        """The request has ended, whether or not it got an engine."""
        if waiting := self._waiting.pop(ticket, None):
            waiting[1].cancel()
        if (engine := self._granted.pop(ticket, None)) is not None:
            since = self._loads[engine].remove(ticket)
            self._sampled += sampled
            self._sampling_s += self._clock() - since if sampled else 0.0
        self._grant()

    def serve_with(self, engines: Collection[int]) -> None:
        self._serving = set(engines)
        self._grant()

    def surplus(self) -> dict[int, int]:
        """How many requests the busiest engines should hand over to those that have none.

        An engine whose cache is full has a queue of its own, which shows only in their age.
        """
        if not (idle := sum(not self._count(engine) for engine in self._serving)):
            return {}
        long_ago = self._clock() - _WORTH_MOVING_S
        old = {
            engine: sum(since < long_ago for _, since in self._loads[engine].requests.values())
            for engine in self._serving
            if self._count(engine) > 1
        }
        busiest = sorted(old, key=old.__getitem__, reverse=True)[:idle]
        return {engine: old[engine] // 2 for engine in busiest if old[engine] > 1}

    def _replace_caller(self, new: Ticket) -> None:
        """A dead process releases nothing."""
        self._processes[new.caller] = new.process
        for ticket in [*self._waiting, *self._granted]:
            if ticket.caller == new.caller:
                self.release(ticket)

    def _grant(self) -> None:
        while self._waiting and any(map(self._has_room, self._serving)):
            ticket, (claim, granted) = self._waiting.popitem(last=False)
            if not granted.cancelled():
                engine = self._with_prefix(claim)
                engine = self._granted[ticket] = self._least_loaded() if engine is None else engine
                self._loads[engine].add(ticket, claim.tokens, self._clock())
                self._remember(claim, engine)
                granted.set_result(engine)

    def _with_prefix(self, claim: Claim) -> int | None:
        """The engine of the episode's last turn, or else of its group, unless that has enough."""
        running = len(self._granted)  # more than a step's with staleness, or in an evaluation
        expected = self._episodes if running < self._episodes else _SLACK * running
        share = expected / len(self._serving)
        limits = {(claim.group, claim.episode): _SLACK * share, (claim.group,): share}
        for prefix, most in () if claim.is_moving else limits.items():
            engine = self._cached_on.get(prefix, -1)
            if engine in self._serving and self._has_room(engine) and self._count(engine) < most:
                return engine
        return None

    def _least_loaded(self) -> int:
        now, rate = self._clock(), self._sampled / self._sampling_s
        roomy = filter(self._has_room, self._serving)
        return min(roomy, key=lambda engine: self._loads[engine].tokens(now, rate))

    def _remember(self, claim: Claim, engine: int) -> None:
        own = claim.group, claim.episode
        for prefix in (own,) if own in self._cached_on else (own, own[:1]):
            self._cached_on[prefix] = engine
            self._cached_on.move_to_end(prefix)
        while len(self._cached_on) > _MOST_PREFIXES:
            self._cached_on.popitem(last=False)

    def _has_room(self, engine: int) -> bool:
        return self._count(engine) < self._max_running

    def _count(self, engine: int) -> int:
        return len(self._loads[engine].requests)
