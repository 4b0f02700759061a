"""The HTTP side: keys, bodies, streams, and each API's errors."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from http import HTTPStatus
from socket import socket
from typing import Protocol, TypeVar

from aiohttp import web
from jinja2 import TemplateError
from pydantic import BaseModel, ValidationError

from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.gateway.anthropic_messages import Messages
from agentic_rl.gateway.api import POLICY, Answer, ApiError, Call, Event, Request
from agentic_rl.gateway.openai_completions import ChatCompletion, TextCompletion
from agentic_rl.gateway.openai_responses import Response

_APIS: dict[str, type[Request]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": Response,
    "/v1/messages": Messages,
    "/v1/v1/messages": Messages,  # Anthropic's client adds /v1 to the URL that OpenAI's needs
}
_BACKLOG = 4096  # a whole step's episodes connect at once
_Body = TypeVar("_Body", bound=BaseModel)


class Session(Protocol):
    """All the calls that have one key."""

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
    posts = {path: partial(_complete, api) for path, api in _APIS.items()} | {**(more_routes or {})}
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


async def read_body(request: web.Request, kind: type[_Body]) -> _Body:
    try:
        return kind.model_validate_json(await request.read())
    except web.HTTPRequestEntityTooLarge:
        message = f"a body may have {request.client_max_size:,} bytes (gateway.max_body_mib)"
        raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message) from None
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:3])
        message = f"invalid, or not supported here: {'; '.join(problems)}"
        raise ApiError(HTTPStatus.BAD_REQUEST, message) from None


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
            raise ApiError(HTTPStatus.NOT_FOUND, f"the routes are {known}")
        return await handler(request, session)
    except (ConnectionError, asyncio.CancelledError):
        raise  # nobody is listening
    except Exception as error:
        refusal = _as_api_error(error)
        if session:
            refusal.model = await _named_model(request, refusal)
            session.refused(refusal, error)
        body = (Messages if "/messages" in request.path else Request).error(refusal)
        return web.json_response(body, status=refusal.status, headers={"x-should-retry": "false"})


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


async def _complete(api: type[Request], request: web.Request, session: Session) -> web.Response:
    body = await read_body(request, api)
    fingerprint = hashlib.sha256(await request.read()).digest()
    is_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # from both makers' SDKs
    call = body.whole_call()
    async with session.answering(call, fingerprint, is_retry=is_retry) as answer:
        if body.stream:
            text = "".join(map(_encoded, body.events(answer)))
            response = web.Response(text=text, content_type="text/event-stream")
        else:
            response = web.json_response(body.response(answer))
        await response.prepare(request)
        await response.write_eof()
    return response


def _encoded(event: Event) -> str:
    name, data = event
    line = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    return f"event: {name}\n{line}" if name else line


async def _models(request: web.Request, session: Session) -> web.Response:
    model = {"id": POLICY, "object": "model", "created": 0, "owned_by": "agentic_rl"}
    return web.json_response({"object": "list", "data": [model]})
