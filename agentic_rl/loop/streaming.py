"""Training on a step's finished groups while the others are still being sampled."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from agentic_rl.core.episode import Group

Part = dict[int, Group]  # by place in the step


@dataclass(frozen=True)
class Streaming:
    """How a step is cut into parts. Another cut gives the same gradient but for rounding."""

    part_size: int | None  # groups, in the order drawn; None takes whatever has finished
    first_wait: int = 1  # for this many groups, as the trainer's devices sample until then


class Stream:
    """The groups of one step that the trainer has not had yet."""

    def __init__(self, streaming: Streaming) -> None:
        self._streaming = streaming
        self._finished: Part = {}
        self._given: set[int] = set()
        self._news = asyncio.Event()

    def add(self, place: int, group: Group) -> None:
        self._finished[place] = group
        self._news.set()

    async def feed_until(
        self, taking: asyncio.Future[list[Group]], train: Callable[[Part], Awaitable[None]]
    ) -> None:
        """Returns once `taking` has ended, but never within a part, which ranks cannot leave."""
        taking.add_done_callback(lambda _: self._news.set())
        while not taking.done():
            self._news.clear()
            if part := self._next_part():
                await train(part)
            else:
                await self._news.wait()

    def rest(self, groups: list[Group]) -> Iterator[Part]:
        """Yields the parts of the step's `groups` that the trainer has not had.

        Parts of a fixed size are cut as if they had come in time.
        """
        places = [place for place in range(len(groups)) if place not in self._given]
        size = self._streaming.part_size or len(groups)
        for first in range(0, len(places), size):
            yield {place: groups[place] for place in places[first:][:size]}

    def _next_part(self) -> Part:
        size, given = self._streaming.part_size, len(self._given)
        places = range(given, given + size) if size else sorted(self._finished)
        is_due = given + len(self._finished) >= self._streaming.first_wait
        if not is_due or not all(place in self._finished for place in places):
            return {}
        self._given.update(places)
        return {place: self._finished.pop(place) for place in places}
