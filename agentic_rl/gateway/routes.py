"""The HTTP side: keys, bodies, streams, and each API's errors."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from socket import socket
from typing import Any, Protocol, TypeVar

from aiohttp import web
from jinja2 import TemplateError
from pydantic import BaseModel, ValidationError

from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.gateway.anthropic_messages import Messages
from agentic_rl.gateway.api import POLICY, Answer, ApiError, Call, Request
from agentic_rl.gateway.openai_completions import ChatCompletion, TextCompletion
from agentic_rl.gateway.openai_responses import Response
from agentic_rl.gateway.stream import Stream

_APIS: dict[str, type[Request]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": Response,
    "/v1/messages": Messages,
    "/v1/v1/messages": Messages,  # Anthropic's client adds /v1 to the URL that OpenAI's needs
}
_COUNTS: dict[str, type[Request]] = {
    "/v1/responses/input_tokens": Response,
    "/v1/messages/count_tokens": Messages,
    "/v1/v1/messages/count_tokens": Messages,
}
UNKNOWN_CALL = "unknown_url"  # the code of a 404 that is more than a client's look around
_BACKLOG = 4096  # a whole step's episodes connect at once
_Body = TypeVar("_Body", bound=BaseModel)


class Session(Protocol):
    """All the calls that have one key."""

    @property
    def ignored_fields(self) -> tuple[str, ...]: ...

    def prompt_tokens(self, call: Call) -> int: ...

    def answering(
        self, call: Call, fingerprint: bytes, *, is_retry: bool
    ) -> AbstractAsyncContextManager[Answer]:
        """The answer is sent inside this. An exception there means that it did not arrive."""
        ...

    def refused(self, refusal: ApiError, cause: Exception) -> None: ...


Handler = Callable[[web.Request, Session], Awaitable[web.StreamResponse]]


async def listen(
    sessions: Callable[[str], Session | None],
    address: tuple[str, int] | socket,
    max_body_bytes: int,
    more_routes: Mapping[str, Handler] | None = None,
) -> web.AppRunner:
    """Serve the APIs at `address`. `sessions` finds the session for a key."""
    posts: dict[str, Handler] = {path: partial(_complete, api) for path, api in _APIS.items()}
    posts |= {path: partial(_count, api) for path, api in _COUNTS.items()}
    posts |= more_routes or {}
    routes = {("POST", path): handler for path, handler in posts.items()}
    routes["GET", "/v1/models"] = _models
    app = web.Application(client_max_size=max_body_bytes)
    app.router.add_route("*", "/{path:.*}", partial(_dispatch, routes, sessions))
    # With cancellation, a client that hangs up stops its sampling.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1.0)
    await runner.setup()
    if isinstance(address, socket):
        await web.SockSite(runner, address).start()
    else:
        await web.TCPSite(runner, *address, backlog=_BACKLOG).start()
    return runner


async def read_body(
    request: web.Request, kind: type[_Body], ignored: tuple[str, ...] = ()
) -> _Body:
    try:
        return kind.model_validate_json(await request.read(), context=ignored)
    except web.HTTPRequestEntityTooLarge:
        message = f"a body may have {request.client_max_size:,} bytes (gateway.max_body_mib)"
        raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message) from None
    except ValidationError as error:
        problems = map(_problem, error.errors()[:3])
        message = f"invalid, or not supported here: {'; '.join(problems)}"
        raise ApiError(HTTPStatus.BAD_REQUEST, message) from None


def _problem(error: Mapping[str, Any]) -> str:
    """With the value that was refused, if that is a word, such as a tool's type."""
    word = f", not {error['input']!r:.60}" if error["type"] == "literal_error" else ""
    place, cause = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
    return ": ".join(filter(None, (place, cause + word)))


async def _dispatch(
    routes: dict[tuple[str, str], Handler],
    sessions: Callable[[str], Session | None],
    request: web.Request,
) -> web.StreamResponse:
    bearer = request.headers.get("Authorization", "").partition(" ")[2]
    session = sessions(request.headers.get("X-Api-Key", "")) or sessions(bearer)
    try:
        if not session:
            raise unknown_key()
        if not (handler := routes.get((request.method, request.path))):
            known = ", ".join(" ".join(route) for route in routes)
            problem = f"there is no {request.method} {request.path:.80}; the routes are {known}"
            is_call = request.method == "POST" and request.path.startswith("/v1/")
            raise ApiError(HTTPStatus.NOT_FOUND, problem, UNKNOWN_CALL if is_call else None)
        return await handler(request, session)
    except (ConnectionError, asyncio.CancelledError):
        raise  # nobody is listening
    except Exception as error:
        refusal = await _refusal(error, request, session)
        body = (Messages if "/messages" in request.path else Request).error(refusal)
        return web.json_response(body, status=refusal.status, headers={"x-should-retry": "false"})


async def _refusal(error: Exception, request: web.Request, session: Session | None) -> ApiError:
    """The error for the client, of which the session is told."""
    refusal = _as_api_error(error)
    if session:
        refusal.model = await _named_model(request, refusal)
        session.refused(refusal, error)
    return refusal


class _Named(BaseModel):
    model: str | None = None


async def _named_model(request: web.Request, refusal: ApiError) -> str | None:
    """The model that a refused request names, if its body can be read that far."""
    if refusal.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        return None
    try:
        return (await read_body(request, _Named)).model
    except ApiError:
        return None


def unknown_key() -> ApiError:
    message = "the API key is wrong, or its episode has ended"
    return ApiError(HTTPStatus.UNAUTHORIZED, message, "invalid_api_key")


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextFullError):
        return ApiError(HTTPStatus.BAD_REQUEST, str(error), "context_length_exceeded")
    if isinstance(error, ValueError | TemplateError):
        return ApiError(HTTPStatus.BAD_REQUEST, str(error))
    return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, f"{type(error).__name__}: {error}")


async def _complete(
    api: type[Request], request: web.Request, session: Session
) -> web.StreamResponse:
    body = await read_body(request, api, session.ignored_fields)
    fingerprint = hashlib.sha256(await request.read()).digest()
    is_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # from both makers' SDKs
    call = body.whole_call()
    answering = partial(session.answering, fingerprint=fingerprint, is_retry=is_retry)
    if not body.stream:
        async with answering(call) as answer:
            response = web.json_response(body.response(answer))
            await response.prepare(request)
            await response.write_eof()
        return response
    stream = Stream(request, body.events(call.id))
    try:
        async with answering(replace(call, on_progress=stream.show)) as answer:
            await stream.end(answer)
    except Exception as error:
        stream.stop()
        if isinstance(error, ConnectionError) or not stream.response.prepared:
            raise
        await stream.fail(await _refusal(error, request, session))
    finally:
        stream.stop()
    return stream.response


async def _count(api: type[Request], request: web.Request, session: Session) -> web.Response:
    body = await read_body(request, api, session.ignored_fields)
    named = {"object": "response.input_tokens"} if api is Response else {}
    return web.json_response({"input_tokens": session.prompt_tokens(body.whole_call()), **named})


async def _models(request: web.Request, session: Session) -> web.Response:
    model = {"id": POLICY, "object": "model", "created": 0, "owned_by": "agentic_rl"}
    return web.json_response({"object": "list", "data": [model]})
