"""The tokens of streamed replies, on their way from an engine's actor to their listeners.

A process fetches those of all its replies on an engine in one call, so the number of calls grows
neither with the tokens nor with the replies.
"""

import asyncio
import itertools
import uuid
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from agentic_rl.core.sampling import SampledToken, TokenListener
from agentic_rl.errors import ProcessDiedError

# By a reply's number: a place in it, and the tokens from there.
News = dict[int, tuple[int, list[SampledToken]]]
_FETCH_EVERY_S = 0.1


@dataclass
class _Outbox:
    tokens: list[SampledToken] = field(default_factory=list)  # only grows, from another thread
    taken: int = 0

    def take(self) -> tuple[int, list[SampledToken]]:
        start, self.taken = self.taken, len(self.tokens)
        return start, self.tokens[start : self.taken]


class Outboxes:
    """The actor's end."""

    def __init__(self) -> None:
        self._by_reader: dict[str, dict[int, _Outbox]] = {}

    @contextmanager
    def opened(self, reader: str, number: int) -> Iterator[TokenListener]:
        outboxes = self._by_reader.setdefault(reader, {})
        outbox = outboxes[number] = _Outbox()
        try:
            yield lambda _, token: outbox.tokens.append(token)
        finally:
            del outboxes[number]
            if not outboxes:
                del self._by_reader[reader]

    def take(self, reader: str) -> News:
        outboxes = self._by_reader.get(reader, {}).items()
        return {number: box.take() for number, box in outboxes if len(box.tokens) > box.taken}


class _Reader:
    """The callers' end, for one engine and one event loop."""

    def __init__(self, fetch: Callable[[str], Awaitable[News]]) -> None:
        self.name, self.numbers = uuid.uuid4().hex, itertools.count()
        self.listeners: dict[int, TokenListener] = {}
        self._reading = asyncio.create_task(self._read(fetch))

    async def _read(self, fetch: Callable[[str], Awaitable[News]]) -> None:
        with suppress(ProcessDiedError):  # its requests report that
            while True:
                await asyncio.sleep(_FETCH_EVERY_S)
                if not self.listeners:
                    return
                for number, (start, tokens) in (await fetch(self.name)).items():
                    if listener := self.listeners.get(number):
                        for place, token in enumerate(tokens, start):
                            listener(place, token)


_readers: dict[Hashable, _Reader] = {}


@contextmanager
def following(
    engine: Hashable, fetch: Callable[[str], Awaitable[News]], listener: TokenListener
) -> Iterator[tuple[str, int]]:
    """Yields the reader's name and a number. The listener gets what is filed under those."""
    key = engine, asyncio.get_running_loop()
    reader = _readers[key] = _readers.get(key) or _Reader(fetch)
    reader.listeners[number := next(reader.numbers)] = listener
    try:
        yield reader.name, number
    finally:
        del reader.listeners[number]
        if not reader.listeners:
            del _readers[key]
