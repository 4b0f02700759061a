"""Calls to the API: paced, tried again while there is hope, and never paid for twice."""

import asyncio
import json
import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import openai
from pydantic import BaseModel, Field

from agentic_rl.agents.remote import errors
from agentic_rl.agents.remote.pacing import Limits, Pacer
from agentic_rl.core.errors import UserError
from agentic_rl.core.memo import Memo
from agentic_rl.core.side_loop import SideLoop
from agentic_rl.core.stopwatch import Stopwatch

Body = dict[str, Any]

FIRST_DELAY_S, _LONGEST_DELAY_S = 0.5, 60.0
_NOTABLE_DELAY_S = 30.0
_ATTEMPTS_TO_CONNECT = 3
_CHARS_A_TOKEN = 3
_GIVEN_UP = re.compile("abort|error|insufficient")


@dataclass(frozen=True)
class ApiSettings:
    model: str
    base_url: str | None
    key: str = field(repr=False)
    limits: Limits = field(default_factory=Limits)
    timeout_s: float = 240.0
    max_attempts: int = 10


class _Function(BaseModel):
    name: str
    arguments: Any = None


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's, Groq's and OpenRouter's name for it
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None

    def is_whole(self) -> bool:
        """False if the server gave up. Grading that would count an outage as a wrong answer."""
        message = self.message or _Message()
        has_reply = message.tool_calls or (message.content, self.text) != (None, None)
        is_excused = self.message and self.finish_reason in ("stop", "length", "content_filter")
        return bool(has_reply or is_excused) and not _GIVEN_UP.search(self.finish_reason or "")


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None

    def tokens(self) -> dict[str, int]:
        return {name: count or 0 for name, count in self.usage or _Usage()}


class Api:
    """It has an event loop of its own, as the agent's and the gateway's both call it."""

    def __init__(
        self, settings: ApiSettings, memo: Memo | None, warn: Callable[[str], None]
    ) -> None:
        self.usage: Counter[str] = Counter()
        self._settings, self._memo, self._warn = settings, memo, warn
        self._client = openai.AsyncOpenAI(
            base_url=settings.base_url, api_key=settings.key, max_retries=0, timeout=None
        )
        self.url = str(self._client.base_url.copy_with(userinfo=b"", query=None))
        self._loop, self._pacer = SideLoop("api"), Pacer(settings.limits)
        self._limit_name = "max_tokens"
        self._has_answered = False
        self._hopeless: str | None = None

    async def complete(self, body: Body, draw: int, waiting: Stopwatch) -> Completion:
        """`draw` tells apart calls with the same body. `waiting` runs while it awaits its turn."""
        return await self._loop.run(self._remembered(body, draw, waiting))

    def masked(self, error: Exception) -> str:
        """The error's text, without the key."""
        cause = error.__cause__ if isinstance(error, openai.APIConnectionError) else None
        return f"{cause or error}".replace(self._settings.key, "***")[:500]

    async def _remembered(self, body: Body, draw: int, waiting: Stopwatch) -> Completion:
        key = ("call", self.url, self._settings.model, body, draw)
        if self._memo and (saved := self._memo.get(key)):
            self.usage["reused"] += 1
            return Completion.model_validate(saved)
        return await self._persistently(body, key, waiting)

    async def _persistently(self, body: Body, key: object, waiting: Stopwatch) -> Completion:
        attempt = 0
        while True:
            try:
                return await self._paced(body, key, waiting)
            except openai.OpenAIError as error:
                attempt += 1
                delay_s = self._delay_s(error, attempt)
            self.usage["retries"] += 1
            with waiting.running():
                await asyncio.sleep(delay_s)

    async def _paced(self, body: Body, key: object, waiting: Stopwatch) -> Completion:
        most = len(json.dumps(body, default=str)) // _CHARS_A_TOKEN + body["max_tokens"]
        with waiting.running():
            ticket = await self._pacer.start(most)
        try:
            if self._hopeless:
                raise UserError(self._hopeless)
            completion = await self._send(body)
            if self._memo:
                self._memo.put(key, completion.model_dump())
            self.usage.update(completion.tokens(), calls=1)
            self._pacer.succeeded(ticket, sum(completion.tokens().values()))
            return completion
        except errors.StalledError:
            waiting.add(self._settings.timeout_s)  # or a few stalls would end the episode
            raise
        except openai.RateLimitError as error:
            self.usage["throttled"] += 1
            self._pacer.throttled(ticket, errors.retry_after_s(error) or 0.0)
            raise
        finally:
            self._pacer.end()

    async def _send(self, body: Body) -> Completion:
        is_chat, timeout_s = "messages" in body, self._settings.timeout_s
        named = {self._limit_name if k == "max_tokens" else k: value for k, value in body.items()}
        route: Any = self._client.chat.completions if is_chat else self._client.completions
        # The SDK's own limit is for each read, which an API that sends blank lines never reaches.
        sending = route.with_raw_response.create(model=self._settings.model, **named)
        try:
            text = (await asyncio.wait_for(sending, timeout_s)).text
        except asyncio.TimeoutError:
            raise errors.StalledError(f"no answer within {timeout_s:g} s (api.timeout_s)") from None
        try:
            completion = Completion.model_validate(json.loads(text))
        except ValueError:
            raise errors.MalformedResponseError(f"not a completion: {text}") from None
        if not completion.choices[0].is_whole():
            raise errors.MalformedResponseError(f"a completion without a reply: {text}")
        self._has_answered = True
        return completion

    def _delay_s(self, error: openai.OpenAIError, attempt: int) -> float:
        """Before the next attempt. Raises if there is to be none."""
        is_known_good = self._has_answered or bool(self.usage["reused"])
        cause = errors.hopeless_cause(error, self._settings.model, is_known_good=is_known_good)
        if cause := cause or self._absence(error, attempt):
            self._hopeless = f"{self.url} {cause}: {self.masked(error)}"
            raise UserError(self._hopeless) from None
        if errors.wants_newer_limit_name(error) and attempt < self._settings.max_attempts:
            self._limit_name = "max_completion_tokens"
            return 0.0
        if not errors.may_pass(error) or attempt >= self._settings.max_attempts:
            raise error
        backoff_s = min(FIRST_DELAY_S * 2 ** (attempt - 1), _LONGEST_DELAY_S)
        delay_s = max(errors.retry_after_s(error) or 0.0, backoff_s * random.uniform(0.5, 1))
        if delay_s >= _NOTABLE_DELAY_S:
            self._warn(f"waiting {delay_s:.0f} s for {self.url}: {self.masked(error)}")
        return delay_s

    def _absence(self, error: openai.OpenAIError, attempt: int) -> str | None:
        is_silent = isinstance(error, openai.APIConnectionError) and not self._has_answered
        enough = min(_ATTEMPTS_TO_CONNECT, self._settings.max_attempts)
        return "cannot be reached" if is_silent and attempt >= enough else None
