"""Calls to a model's API: paced, tried again while there is hope, and never paid for twice."""

import asyncio
import functools
import json
from collections import Counter
from dataclasses import dataclass, field
from typing import NoReturn

from agentic_rl.errors import UserError
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.response_cache import ResponseCache
from agentic_rl.runtime.side_loop import SideLoop
from agentic_rl.services import errors, http
from agentic_rl.services.completion import Completion, Listing
from agentic_rl.services.dialect import Body, Dialect
from agentic_rl.services.http import NoConnectionError, ServiceError, StalledError
from agentic_rl.services.pacing import ApiConfig, Pacer
from agentic_rl.services.providers import Endpoint

_NOTABLE_DELAY_S = 30.0
_LISTING_S = 10.0
_CHARS_A_TOKEN = 3
_FIRST_GUESS, _TOKENS_WITHOUT_LIMIT = 1024, 8192  # of a reply's tokens
_FIRST_TOKEN_S, _SLOWEST_TOKENS_A_SECOND = 240.0, 20.0
_OUR_FIELDS = {"model", "messages", "prompt", "tools", "stream", "n"}


@dataclass(frozen=True)
class ApiSettings:
    model: str
    endpoint: Endpoint
    extra_body: Body = field(default_factory=dict)
    limits: ApiConfig = field(default_factory=ApiConfig)
    attempts_to_connect: int = 3  # before an API that has never answered stops the run

    def __post_init__(self) -> None:
        if ours := _OUR_FIELDS & self.extra_body.keys():
            raise UserError(f"extra_body cannot set `{min(ours)}`, which each call sets itself")

    def timeout_for(self, reply_tokens: int) -> float:
        usual = _FIRST_TOKEN_S + reply_tokens / _SLOWEST_TOKENS_A_SECOND
        return usual if self.limits.timeout_s == "auto" else self.limits.timeout_s


class Api:
    """One model behind an OpenAI-compatible API. Any event loop may call it."""

    def __init__(self, settings: ApiSettings, cache: ResponseCache | None) -> None:
        self.usage: Counter[str] = Counter()
        self.url = http.shown(settings.endpoint.route(""))
        self._settings, self._cache = settings, cache
        self._pacer, self._probing = Pacer(settings.limits), asyncio.Lock()
        self._dialect = Dialect(f"{settings.model} at {self.url}")
        self._hopeless: str | None = None

    async def complete(self, body: Body, draw: int = 0) -> Completion:
        """The reply to `messages` or a `prompt`. `draw` tells apart calls with the same body.

        Raises a ServiceError if this call fails, and an UnusableApiError if all will.
        """
        return await _loop().run(self._remembered(body | self._settings.extra_body, draw))

    async def _remembered(self, body: Body, draw: int) -> Completion:
        weights = await asyncio.shield(self._weights) if self._cache else []
        key = ("call", self.url, self._settings.model, body, draw, *weights)
        if self._cache and (saved := self._cache.get(key)):
            self.usage["reused"] += 1
            return Completion.model_validate(saved)
        try:
            return await self._persistently(body, key)
        except ServiceError as error:
            if not error.may_pass and not errors.is_full_context(error):
                await self._probe(is_chat="messages" in body)
            raise

    @functools.cached_property
    def _weights(self) -> asyncio.Task[list[str]]:
        return asyncio.create_task(self._find_weights())

    async def _find_weights(self) -> list[str]:
        """The path of the weights, where the server lists it, as vLLM does.

        People serve one checkpoint after another under the same name.
        """
        model, endpoint = self._settings.model, self._settings.endpoint
        try:
            text = await http.request(endpoint.route("models"), None, endpoint.headers, _LISTING_S)
            listed = Listing.model_validate_json(text).data
        except (ServiceError, ValueError):  # many have no list; the calls will report an outage
            return []
        return [entry.root for entry in listed if entry.id == model and entry.root]

    async def _persistently(self, body: Body, key: object) -> Completion:
        """Calls with retries. A throttled call goes on for as long as other calls get through."""
        attempts = self._settings.limits.max_attempts
        while True:
            answered = self.usage["calls"]
            try:
                async for attempt in http.retrying(attempts, self._note_retry):
                    with attempt:
                        return await self._attempt(body, key, attempt.retry_state.attempt_number)
            except ServiceError as error:
                if not errors.is_throttle(error) or attempts == 1:
                    raise
                if self.usage["calls"] == answered:
                    if "quota" in error.body.lower():
                        self._give_up("says that the account is out of credit or quota", error)
                    raise

    async def _attempt(self, body: Body, key: object, number: int) -> Completion:
        settings = self._settings
        try:
            return await self._paced(body, key)
        except ServiceError as error:
            has_answered = bool(self.usage["calls"])
            if cause := errors.hopeless_cause(error, settings.model, has_answered=has_answered):
                self._give_up(cause, error)
            is_absent = isinstance(error, NoConnectionError) and not has_answered
            most = min(settings.attempts_to_connect, settings.limits.max_attempts)
            if is_absent and number >= most:
                self._give_up("cannot be reached", error)
            raise

    async def _paced(self, body: Body, key: object) -> Completion:
        reply_tokens = body.get("max_tokens", _TOKENS_WITHOUT_LIMIT)
        prompt_tokens = len(json.dumps(body, default=str)) // _CHARS_A_TOKEN
        # A limit leaves room for the longest thought, so reserving it would starve other calls.
        usual = self.usage["completion_tokens"] // max(1, self.usage["calls"]) or _FIRST_GUESS
        ticket = await self._pacer.start(prompt_tokens + min(usual, reply_tokens))
        try:
            if self._hopeless:
                raise errors.UnusableApiError(self._hopeless)
            completion = await self._negotiated(body, self._settings.timeout_for(reply_tokens))
            if self._cache and key:
                self._cache.put(key, completion.model_dump())
            self.usage.update(completion.tokens(), calls=1)
            self._pacer.succeeded(ticket, sum(completion.tokens().values()))
            return completion
        except ServiceError as error:
            if errors.is_throttle(error):
                self.usage["throttled"] += 1
                self._pacer.throttled(ticket, error.retry_after_s)
            raise
        finally:
            self._pacer.end()

    async def _negotiated(self, body: Body, timeout_s: float) -> Completion:
        request, is_limited = self._dialect.request(body), False
        while True:
            try:
                completion = await self._send(request, timeout_s)
                return completion.model_copy(update={"limited_by_context": is_limited})
            except ServiceError as error:
                if (mended := self._dialect.mended(request, error)) is None:
                    raise
                request, is_limited = mended, is_limited or errors.is_full_context(error)

    async def _send(self, request: Body, timeout_s: float) -> Completion:
        model, endpoint = self._settings.model, self._settings.endpoint
        url = endpoint.route("chat/completions" if "messages" in request else "completions")
        try:
            text = await http.request(url, {"model": model, **request}, endpoint.headers, timeout_s)
        except ServiceError as error:
            if errors.is_over_allowance(error):
                raise errors.OverAllowanceError(str(error), error.status, error.body) from None
            raise
        try:
            completion = Completion.model_validate(json.loads(text))
        except ValueError:
            completion = None
        if not (completion and completion.choices[0].is_whole):
            said = http.masked(text, endpoint.headers)
            raise errors.MalformedResponseError(f"{self.url} gave no whole completion: {said}")
        return completion

    async def _probe(self, *, is_chat: bool) -> None:
        """Stops the run if an API that has answered nothing also refuses the plainest call.

        That catches a retired model or a wrong field in whatever words the provider has for it.
        """
        plain: Body = {"messages": [{"role": "user", "content": "Hi"}]}
        body = (plain if is_chat else {"prompt": "Hi"}) | {"max_tokens": 16}
        async with self._probing:
            if self.usage["calls"]:
                return
            try:
                await self._attempt(body | self._settings.extra_body, None, 0)
            except ServiceError as error:
                if not error.may_pass:
                    what = "the key" if error.status == 403 else "even the plainest call"
                    self._give_up(f"refuses {what} for the model {self._settings.model}", error)

    def _note_retry(self, error: ServiceError, delay_s: float) -> None:
        self.usage["retries"] += 1
        if delay_s >= _NOTABLE_DELAY_S or isinstance(error, StalledError):
            logger.warning(f"trying again in {delay_s:.0f} s, as {error}")

    def _give_up(self, cause: str, error: ServiceError) -> NoReturn:
        if cause.startswith("refuses the key") and not self._settings.endpoint.key_variable:
            cause += " (none was sent; name its variable in api_key_env)"
        self._hopeless = f"the API {cause}: {error}"
        raise errors.UnusableApiError(self._hopeless) from None


@functools.cache
def _loop() -> SideLoop:
    """The loop that all calls run on, as an agent's and the gateway's share one pacer."""
    return SideLoop("api")
