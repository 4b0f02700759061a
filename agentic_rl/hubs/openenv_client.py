"""OpenEnv's wire protocol: a schema over HTTP, and a WebSocket for each episode.

Its own client is not used, as its package needs an older `mcp` than our tools do.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from time import monotonic
from typing import Any

import aiohttp

from agentic_rl.hubs.program import HubError
from agentic_rl.hubs.programs.serving import MAX_LINE_BYTES
from agentic_rl.runtime.service_calls import waiting

_KNOCK_EVERY_S = 0.05


class InvalidActionError(Exception):
    """The model's action does not fit the server's schema. The message is for the model."""


class Client:
    def __init__(self, url: str, timeout_s: float, socket_path: str | None = None) -> None:
        self.socket_path, self._url, self._timeout_s = socket_path, url.rstrip("/"), timeout_s
        self._http = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(socket_path, limit=0)
            if socket_path
            else aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=timeout_s),
            trust_env=not socket_path,
        )
        self._queue = asyncio.Lock()  # of the episodes that found the server full
        self._places = 0  # that this process holds

    async def close(self) -> None:
        await self._http.close()

    async def action_schema(self) -> dict[str, Any]:
        with self._as_outage():
            async with self._http.get(f"{self._url}/schema", raise_for_status=True) as response:
                schemas = await response.json()
        if not isinstance(schemas, dict) or not isinstance(schemas.get("action"), dict):
            raise HubError(f"{self._url}/schema has no schema of an action")
        return schemas["action"]

    @asynccontextmanager
    async def connection(self) -> AsyncIterator["Connection"]:
        """An environment of the episode's own. Waiting for a place is not counted as its time."""
        with waiting():
            connection = (not self._queue.locked() and await self._knock()) or await self._wait()
        self._places += 1
        try:
            yield connection
        finally:
            self._places -= 1
            await connection.close()

    async def _wait(self) -> "Connection":
        async with self._queue:
            since = monotonic()
            while not (connection := await self._knock()):
                since = monotonic() if self._places else since
                if monotonic() - since > self._timeout_s:
                    raise HubError(
                        f"the server had no free session for {self._timeout_s:g} s "
                        "(hub.timeout_s); raise its max_concurrent_envs"
                    )
                await asyncio.sleep(_KNOCK_EVERY_S)
            return connection

    async def _knock(self) -> "Connection | None":
        with self._as_outage():
            socket = await self._http.ws_connect(f"{self._url}/ws", max_msg_size=MAX_LINE_BYTES)
        connection, is_admitted = Connection(socket, self._timeout_s), False
        try:
            is_admitted = await connection.is_admitted()
        finally:
            if not is_admitted:
                await connection.close()
        return connection if is_admitted else None

    @contextmanager
    def _as_outage(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, ValueError, asyncio.TimeoutError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise HubError(f"no OpenEnv server answers at {self._url} ({cause})") from error


class Connection:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, timeout_s: float) -> None:
        self._socket, self._timeout_s = socket, timeout_s
        self._answers: asyncio.Queue[str | None] = asyncio.Queue()
        # Pings are answered only while reading, and a server hangs up on a client that ignores
        # them, as one would for the minutes that a model may think.
        self._reading = asyncio.create_task(self._read())

    async def _read(self) -> None:
        try:
            async for message in self._socket:
                if message.type == aiohttp.WSMsgType.TEXT:
                    self._answers.put_nowait(message.data)
        finally:
            self._answers.put_nowait(None)

    async def close(self) -> None:
        self._reading.cancel()
        await self._socket.close()

    async def is_admitted(self) -> bool:
        """A full server says so and hangs up, and its words may be lost in that."""
        answer = await self._exchange({"type": "state"})
        code = answer and answer["type"] == "error" and answer["data"].get("code")
        if answer and code in ("FACTORY_ERROR", "SESSION_ERROR"):
            raise _server_error(answer["data"])
        return bool(answer) and code != "CAPACITY_REACHED"

    async def reset(self, **arguments: Any) -> dict[str, Any]:
        """Returns the `observation`, the `reward`, and whether the episode is `done`."""
        return _outcome(await self._exchange({"type": "reset", "data": arguments}))

    async def step(self, action: dict[str, Any]) -> dict[str, Any]:
        answer = await self._exchange({"type": "step", "data": action})
        errors = answer["data"].get("errors") if answer and answer["type"] == "error" else None
        if errors and all(_is_about(action, error) for error in errors):
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in errors)
            raise InvalidActionError("; ".join(problems))
        return _outcome(answer)

    async def _exchange(self, message: dict[str, Any]) -> dict[str, Any] | None:
        with suppress(ConnectionError):  # the server's last words tell more
            await self._socket.send_json(message)
        try:
            answer = await asyncio.wait_for(self._answers.get(), self._timeout_s)
        except asyncio.TimeoutError:
            raise HubError(
                f"the server gave no answer within {self._timeout_s:g} s (hub.timeout_s)"
            ) from None
        return json.loads(answer) if answer else None


def _is_about(action: dict[str, Any], error: dict[str, Any]) -> bool:
    """The server reports an invalid observation of its own in the same way as an invalid action."""
    value: Any = action
    for step in error["loc"]:
        if error.get("input") == value:
            return True
        with suppress(LookupError, TypeError):  # a step may also name the member of a union
            value = value[step]
    return error.get("input") == value


def _outcome(answer: dict[str, Any] | None) -> dict[str, Any]:
    if not answer:
        raise HubError("the server hung up")
    if answer["type"] == "error":
        raise _server_error(answer["data"])
    return answer["data"]


def _server_error(data: dict[str, Any]) -> HubError:
    details = f" {data['errors']!r:.500}" if "errors" in data else ""
    return HubError(f"the server failed with {data.get('code')}: {data.get('message')}{details}")
