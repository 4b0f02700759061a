"""The gateway of a rollout worker, which gives each episode a key."""

import asyncio
import os
import resource
import secrets
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from functools import cache, partial
from http import HTTPStatus
from socket import socket
from typing import Any

from agentic_rl.agents.chat import ROLE_MARK, Chat
from agentic_rl.agents.dialogue import ContextFullError, RefusedCallError
from agentic_rl.agents.external import SecondModelError, keep_episodes_local
from agentic_rl.agents.function import Agent
from agentic_rl.compat.agentsdk.api import BaseEngineWrapper
from agentic_rl.core.episode import Task
from agentic_rl.errors import UserError
from agentic_rl.gateway.api import POLICY, Answer, ApiError, Call
from agentic_rl.gateway.attempt import Attempt, prompt_tokens
from agentic_rl.gateway.config import GatewayConfig
from agentic_rl.gateway.routes import UNKNOWN_CALL, listen, unknown_key
from agentic_rl.runtime.side_loop import SideLoop


def with_gateway(
    agent: Agent | type[BaseEngineWrapper], settings: GatewayConfig
) -> Agent | type[BaseEngineWrapper]:
    """The agent, with a URL and a key for each of its episodes if the gateway is enabled."""
    keep_episodes_local()
    if not settings.enabled or isinstance(agent, type):
        return agent
    if missing := [name for name in settings.pass_env if name not in os.environ]:
        raise UserError(f"gateway.pass_env: the variable {missing[0]} is not set")
    return partial(_run_served, agent, settings)


async def _run_served(agent: Agent, settings: GatewayConfig, task: Task, chat: Chat) -> Any:
    server, key = _server(settings.max_body_bytes), f"sk-{secrets.token_urlsafe(24)}"
    chat._address = (server.url, key)
    chat._serve_on = partial(_serving_alone, settings.max_body_bytes)
    chat._passed_variables = {name: os.environ[name] for name in settings.pass_env}
    server.sessions[key] = _EpisodeSession(chat, settings)
    try:
        return await agent(task, chat)
    finally:
        await asyncio.shield(server.loop.run(server.sessions.pop(key).close()))


@asynccontextmanager
async def _serving_alone(max_body_bytes: int, key: str, listener: socket) -> AsyncIterator[str]:
    """Serve a socket inside a workspace, where no other episode's or role's key is known."""
    server, url = _server(max_body_bytes), f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    own = {key: server.session(key)}
    starting = server.loop.submit(listen(own.get, listener, max_body_bytes))

    async def stop() -> None:
        await (await asyncio.wrap_future(starting)).cleanup()

    try:
        await asyncio.shield(asyncio.wrap_future(starting))
        yield url
    finally:
        await asyncio.shield(server.loop.run(stop()))


class _Server:
    """The HTTP server. It has its own loop, so an agent that blocks does not wait for itself."""

    def __init__(self, max_body_bytes: int) -> None:
        self.sessions: dict[str, _EpisodeSession] = {}
        self.loop = SideLoop("gateway")
        # Both ends of each connection are in this process, and the usual soft limit is 1,024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
        starting = listen(self.session, ("127.0.0.1", 0), max_body_bytes)
        self._runner = self.loop.submit(starting).result()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    def session(self, key: str) -> "_EpisodeSession | None":
        own, has_role, role = key.partition(ROLE_MARK)
        session = self.sessions.get(own)
        return session.of_role(role) if session and has_role else session


_server = cache(_Server)


class _EpisodeSession:
    """One episode's calls. A reply that the agent never saw earned nothing, and is not trained."""

    def __init__(self, chat: Chat, settings: GatewayConfig) -> None:
        self._chat, self._recording = chat, chat._dialogue.recording
        self._settings = settings.model_copy(update={"repairs": 0} if chat.evaluating else {})
        self._models: set[str] = set()  # that its calls have named
        self._refusal: tuple[ApiError, int] | None = None  # the latest, and the turns before it
        self._sent: defaultdict[bytes, list[Attempt]] = defaultdict(list)
        self._lost: Counter[bytes] = Counter()
        self._under_way: set[asyncio.Task[Any]] = set()
        self._is_closed = False
        self._of_roles: dict[Chat, _EpisodeSession] = {}

    def of_role(self, role: str) -> "_EpisodeSession | None":
        """The session of a key that names a role. An unknown role fails the episode."""
        try:
            chat = self._chat.as_role(role)
        except ValueError as error:
            self._recording.outage = self._recording.outage or error
            return None
        own = _EpisodeSession(chat, self._settings)
        return self if chat is self._chat else self._of_roles.setdefault(chat, own)

    @asynccontextmanager
    async def answering(
        self, call: Call, fingerprint: bytes, *, is_retry: bool
    ) -> AsyncIterator[Answer]:
        if self._is_closed:
            raise unknown_key()
        if second := self._second_model(call.model):
            raise ApiError(HTTPStatus.BAD_REQUEST, str(second), "model_not_found")
        if is_retry:
            self._write_off_one(fingerprint)
        must_sample = self._chat._is_trained and not self._chat.evaluating
        attempt = Attempt(self._chat._dialogue, must_sample, self._chat._is_trained)
        work = asyncio.create_task(attempt.answer(call, self._chat._settings, self._settings))
        self._under_way.add(work)
        try:
            yield await work
        except BaseException as error:
            if attempt.was_shown and isinstance(error, asyncio.CancelledError | ConnectionError):
                attempt.end_early()
                self._sent[fingerprint].append(attempt)
            else:
                attempt.drop()
                self._lost[fingerprint] += 1
            if self._is_closed:
                raise unknown_key() from None
            raise
        else:
            self._sent[fingerprint].append(attempt)
        finally:
            self._under_way.discard(work)

    @property
    def ignored_fields(self) -> tuple[str, ...]:
        return self._settings.ignore_fields

    def prompt_tokens(self, call: Call) -> int:
        return prompt_tokens(self._chat._dialogue, call)

    def refused(self, refusal: ApiError, cause: Exception) -> None:
        """Record a refusal, or an agent that catches it would be graded as if all was well."""
        recording = self._recording
        self._second_model(refusal.model)
        if refusal.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            recording.sampler_error = recording.sampler_error or cause
        elif refusal.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            recording.note_full_context()  # no context holds as much as a body may
        elif refusal.code == UNKNOWN_CALL or (
            refusal.status == HTTPStatus.BAD_REQUEST and not isinstance(cause, ContextFullError)
        ):
            recording.own_counts["refused_calls"] += 1
            self._refusal = refusal, len(recording.turns)

    async def close(self) -> None:
        """Cancel the calls under way, and fail the episode if a refusal has shaped its reward."""
        self._is_closed = True
        await asyncio.gather(*(session.close() for session in self._of_roles.values()))
        unfinished = [work for work in self._under_way if work.cancel()]
        while self._under_way.intersection(unfinished):  # until their turns are settled
            await asyncio.sleep(0)
        self._second_model(None)
        if self._refusal and len(self._recording.turns) <= self._refusal[1]:
            message = f"the gateway refused the agent's last call: {self._refusal[0]}"
            self._recording.outage = self._recording.outage or RefusedCallError(message)

    def _second_model(self, name: str | None) -> SecondModelError | None:
        """Note a call's model, and fail the episode if its calls are not all for the policy.

        Without `gateway.models`, nothing says which of two names is the policy's. So the episode
        fails whichever came first, and even if the agent catches the error.
        """
        self._models |= {name} if name else set()
        names = self._models | ({POLICY} if self._chat._has_completed else set())
        if patterns := self._settings.models:
            known = {n for n in names for pattern in (POLICY, *patterns) if fnmatchcase(n, pattern)}
            if not (others := sorted(names - known)):
                return None
            problem = f"the agent called {others[0]!r:.80}, which is not among gateway.models"
        elif len(names) > 1:
            problem = f"the agent called more than one model, {sorted(names)!r:.200}"
        else:
            return None
        error = SecondModelError(
            f"{problem}, and a key reaches one model. Make a judge or another model a role, or "
            "give it its own URL and key (gateway.pass_env passes them to a program). If the "
            "names all stand for the policy, list them in gateway.models"
        )
        self._recording.outage = self._recording.outage or error
        return error

    def _write_off_one(self, fingerprint: bytes) -> None:
        """Drop one earlier attempt for a retry. Only one, as an agent may repeat on purpose."""
        if self._lost[fingerprint]:
            self._lost[fingerprint] -= 1
        elif self._sent[fingerprint]:
            self._sent[fingerprint].pop().drop()
