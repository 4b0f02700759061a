"""The gateway of a rollout worker, which gives each episode a key."""

import asyncio
import resource
import secrets
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from typing import Any

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.agents.function import Agent
from agentic_rl.agents.outsiders import keep_episodes_local
from agentic_rl.agents.plugin.api import BaseEngineWrapper
from agentic_rl.core.episode import Task
from agentic_rl.core.side_loop import SideLoop
from agentic_rl.gateway.answering import Attempt, GatewaySettings
from agentic_rl.gateway.api import Answer, ApiError, Call
from agentic_rl.gateway.routes import listen, unknown_key

_UNSUPPORTED = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def with_gateway(
    agent: Agent | type[BaseEngineWrapper], settings: GatewaySettings | None
) -> Agent | type[BaseEngineWrapper]:
    keep_episodes_local()
    return _Served(agent, settings) if settings and not isinstance(agent, type) else agent


@dataclass(frozen=True)
class _Served:
    agent: Agent
    settings: GatewaySettings

    async def __call__(self, task: Task, chat: Chat) -> Any:
        server, key = _server(self.settings.max_body_bytes), f"sk-{secrets.token_urlsafe(24)}"
        chat._address = (server.url, key)
        server.sessions[key] = _EpisodeSession(chat, self.settings)
        try:
            return await self.agent(task, chat)
        finally:
            await asyncio.shield(server.loop.run(server.sessions.pop(key).close()))


class _Server:
    """It has a loop of its own, so an agent that blocks on it does not wait for itself."""

    def __init__(self, max_body_bytes: int) -> None:
        self.sessions: dict[str, _EpisodeSession] = {}
        self.loop = SideLoop("gateway")
        _allow_many_connections()
        starting = listen(self.sessions.get, ("127.0.0.1", 0), max_body_bytes)
        self._runner = self.loop.submit(starting).result()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"


_server = cache(_Server)


def _allow_many_connections() -> None:
    """Both ends of each are in this process, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


class _EpisodeSession:
    """A reply that the agent never saw had no part in its reward, so it is not trained."""

    def __init__(self, chat: Chat, settings: GatewaySettings) -> None:
        self._chat, self._settings = chat, settings
        self._sent: defaultdict[bytes, list[Attempt]] = defaultdict(list)
        self._lost: Counter[bytes] = Counter()
        self._under_way: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    @asynccontextmanager
    async def answering(
        self, call: Call, fingerprint: bytes, *, is_retry: bool
    ) -> AsyncIterator[Answer]:
        if self._is_closed:
            raise unknown_key()
        if is_retry:
            self._write_off_one(fingerprint)
        attempt = Attempt(self._chat._dialogue)
        work = asyncio.create_task(attempt.answer(call, self._chat._settings, self._settings))
        self._under_way.add(work)
        try:
            yield await work
        except BaseException:
            attempt.drop()
            self._lost[fingerprint] += 1
            if self._is_closed:
                raise unknown_key() from None
            raise
        else:
            self._sent[fingerprint].append(attempt)
        finally:
            self._under_way.discard(work)

    def refused(self, refusal: ApiError, cause: Exception) -> None:
        """Many agents catch an API's errors, and would then be graded as if nothing was wrong."""
        recording = self._chat._dialogue.recording
        if refusal.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            recording.sampler_error = recording.sampler_error or cause
        elif refusal.status in _UNSUPPORTED and not isinstance(cause, ContextFullError):
            recording.counts["refused_calls"] += 1

    async def close(self) -> None:
        self._is_closed = True
        unfinished = [work for work in self._under_way if work.cancel()]
        while self._under_way.intersection(unfinished):  # until their turns are dropped
            await asyncio.sleep(0)

    def _write_off_one(self, fingerprint: bytes) -> None:
        """An agent may ask the same on purpose, so a retry stands for just one earlier attempt."""
        if self._lost[fingerprint]:
            self._lost[fingerprint] -= 1
        elif self._sent[fingerprint]:
            self._sent[fingerprint].pop().drop()
