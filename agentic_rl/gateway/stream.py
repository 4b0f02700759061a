"""Sending an answer as server-sent events, while it is sampled."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from aiohttp import web

from agentic_rl.gateway.api import Answer, ApiError, Event, Events, Progress

KEEP_ALIVE_S = 0.5
# Clients know a refusal by its status, which the first byte settles. So a stream waits this long
# for its prompt to be accepted, which only a remote model or a starting server needs.
_ACCEPTANCE_S = 15.0
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


@dataclass
class _Sent:
    """What the client has of one choice's thought, or of its text. Nothing can be taken back."""

    text: str = ""  # of the latest reply
    follows_other: bool = False

    def begin_anew(self) -> None:
        self.text, self.follows_other = "", self.follows_other or bool(self.text)

    def more(self, text: str) -> str:
        """What this adds, if it goes on from there."""
        if not text.startswith(self.text):
            return ""
        new, self.text = text[len(self.text) :], text
        if new and self.follows_other:
            new, self.follows_other = f"\n\n{new}", False
        return new

    def rest(self, whole: str) -> str:
        if not whole.startswith(self.text):
            self.text = self.text.lstrip()  # as is the text beside a call
        if not whole.startswith(self.text):  # a late mark has made a thought of it
            self.begin_anew()
        return self.more(whole)


class _SentChoice:
    def __init__(self) -> None:
        self._reasoning, self._text, self._repairs = _Sent(), _Sent(), 0
        self._has_text = False  # then it is too late for a thought, as an answer has just one

    def more(self, progress: Progress) -> tuple[str, str]:
        if progress.repairs > self._repairs:
            self._repairs = progress.repairs
            self._reasoning.begin_anew()
            self._text.begin_anew()
        reasoning = "" if self._has_text else self._reasoning.more(progress.reasoning)
        self._has_text |= bool(text := self._text.more(progress.text))
        return reasoning, text

    def rest(self, reasoning: str, text: str) -> tuple[str, str]:
        return "" if self._has_text else self._reasoning.rest(reasoning), self._text.rest(text)


class Stream:
    """One streamed HTTP response.

    It writes from its start until `stop`, and then once more in `end` or `fail`.
    """

    def __init__(self, request: web.Request, events: Events) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._request, self._events = request, events
        self._sent = defaultdict[int, _SentChoice](_SentChoice)
        self._unsent: dict[int, Progress] = {}  # the latest alone, however slowly a client reads
        self._prompt_tokens = 0
        self._is_accepted, self._has_news = asyncio.Event(), asyncio.Event()
        self._writing = asyncio.create_task(self._write_progress())

    def show(self, progress: Progress) -> None:
        self._prompt_tokens = self._prompt_tokens or progress.prompt_tokens
        self._unsent[progress.choice] = progress
        self._is_accepted.set()
        self._has_news.set()

    def stop(self) -> None:
        if not self._writing.cancel() and not self._writing.cancelled():
            self._writing.result()

    async def end(self, answer: Answer) -> None:
        """In one write, as a client may hang up as soon as it has the last event."""
        self.stop()
        self._prompt_tokens = self._prompt_tokens or answer.prompt_tokens
        begun, choices = await self._begin(), []
        for index, choice in enumerate(answer.choices):
            if unsent := self._unsent.get(index):  # it may be the start of a repair
                self._sent[index].more(unsent._replace(reasoning="", text=""))
            reasoning, text = self._sent[index].rest(choice.reasoning, choice.text)
            choices.append(replace(choice, reasoning=reasoning, text=text))
        ending = self._events.end(replace(answer, choices=choices))
        await self.response.write_eof(begun + _encoded(ending))

    async def fail(self, error: ApiError) -> None:
        await self.response.write_eof(_encoded(self._events.failure(error)))

    async def _begin(self) -> bytes:
        if self.response.prepared:
            return b""
        await self.response.prepare(self._request)
        return _encoded(self._events.begin(self._prompt_tokens))

    async def _write_progress(self) -> None:
        loop = asyncio.get_running_loop()
        await _wait(self._is_accepted, _ACCEPTANCE_S)
        due = loop.time() + KEEP_ALIVE_S
        with suppress(ConnectionError):  # `end` meets it too, and the answer is then dropped
            while True:
                await _wait(self._has_news, due - loop.time())
                self._has_news.clear()
                news = [(i, *self._sent[i].more(each)) for i, each in self._unsent.items()]
                self._unsent.clear()
                news = [each for each in news if any(each[1:])]
                if news or loop.time() >= due:
                    begun = await self._begin()
                    events = [event for each in news for event in self._events.more(*each)]
                    await self.response.write(begun + _encoded(events or self._events.keep_alive()))
                    due = loop.time() + KEEP_ALIVE_S


async def _wait(event: asyncio.Event, most_s: float) -> None:
    """Not by `wait_for`, which can swallow a cancellation before Python 3.12."""
    timer = asyncio.get_running_loop().call_later(most_s, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()


def _encoded(events: Iterable[Event]) -> bytes:
    lines = []
    for name, data in events:
        lines += [f"event: {name}\n"] if name else []
        lines.append(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n")
    return "".join(lines).encode()
