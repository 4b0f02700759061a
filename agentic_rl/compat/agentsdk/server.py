"""A plugin's `server_addresses`: its completions over HTTP, in OpenAI's format."""

import asyncio
import json
import os
import time
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from aiohttp import web

from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.agents.external import SecondModelError
from agentic_rl.agents.template import ChatTemplate
from agentic_rl.compat.agentsdk.completions import Response, chat_prompt
from agentic_rl.runtime.side_loop import SideLoop

_LOOPBACK = "0100007F"  # as Linux lists 127.0.0.1, also at the end of its IPv6 form
_ESTABLISHED = "01"
Complete = Callable[[dict[str, Any]], Awaitable[Response]]
_BACKLOG = 1024  # a whole batch connects at once
_MAX_BODY_BYTES = 16 * 2**20
_ROUTES = {"/v1/completions": "text_completion", "/v1/chat/completions": "chat.completion"}


def is_own_user(peer_port: int, own_port: int) -> bool:
    """Whether this user owns the caller's socket. A plugin's HTTP client sends no key of ours."""
    ends = (f"{_LOOPBACK}:{peer_port:04X}", f"{_LOOPBACK}:{own_port:04X}")
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for line in table.read_text().splitlines():
            _, local, remote, state, _, _, _, user, *_ = line.split()
            if local.endswith(ends[0]) and remote.endswith(ends[1]) and state == _ESTABLISHED:
                return int(user) == os.geteuid()
    return False


def start_server(complete: Complete, template: ChatTemplate) -> str:
    """Returns the address. The server has a loop of its own, as a plugin may block on it."""
    listening = _listen(partial(_handle, complete, template))
    return f"127.0.0.1:{SideLoop('plugin server').submit(listening).result()}"


async def _listen(handler: Callable[[web.BaseRequest], Awaitable[web.Response]]) -> int:
    runner = web.ServerRunner(web.Server(handler, access_log=None, auto_decompress=False))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=_BACKLOG).start()
    return runner.addresses[0][1]


async def _handle(
    complete: Complete, template: ChatTemplate, request: web.BaseRequest
) -> web.Response:
    if request.method != "POST":
        return _refusal(HTTPStatus.NOT_IMPLEMENTED, f"Unsupported method ({request.method!r})")
    peer, own = request.get_extra_info("peername"), request.get_extra_info("sockname")
    if not peer or not await asyncio.to_thread(is_own_user, peer[1], own[1]):
        return _refusal(HTTPStatus.FORBIDDEN, "only the user who started the run may call this")
    if not (kind := _ROUTES.get("/" + request.raw_path.lstrip("/"))):
        return _refusal(HTTPStatus.NOT_FOUND, f"the routes are {' and '.join(_ROUTES)}")
    try:
        if not 0 < (size := request.content_length or 0) <= _MAX_BODY_BYTES:
            raise ValueError(f"a body needs a Content-Length of 1 to {_MAX_BODY_BYTES} bytes")
        body = dict(json.loads(await request.content.readexactly(size)))
        streams = body.pop("stream", False)
        response = await _answer(complete, template, kind, body)
    except (ValueError, TypeError, KeyError, ContextFullError, SecondModelError) as error:
        return _refusal(HTTPStatus.BAD_REQUEST, f"{type(error).__name__}: {error}")
    except Exception as error:  # a sampler's failure also fails the batch
        return _refusal(HTTPStatus.INTERNAL_SERVER_ERROR, f"{type(error).__name__}: {error}")
    if streams:
        events = f"data: {json.dumps(_as_chunk(response))}\n\ndata: [DONE]\n\n"
        return _reply(HTTPStatus.OK, events, "text/event-stream")
    return _reply(HTTPStatus.OK, json.dumps(response))


async def _answer(
    complete: Complete, template: ChatTemplate, kind: str, body: dict[str, Any]
) -> Response:
    if kind == "chat.completion":
        body["prompt"] = chat_prompt(template, body.pop("messages"))
    response = await complete(body)
    if kind == "chat.completion":
        response["choices"] = list(map(_as_chat_choice, response["choices"]))
    names = {"id": uuid.uuid4().hex, "object": kind, "model": body.get("model", "")}
    return response | names | {"created": int(time.time())}


def _refusal(status: HTTPStatus, message: str) -> web.Response:
    return _reply(status, json.dumps({"error": {"message": message, "type": status.phrase}}))


def _reply(status: HTTPStatus, text: str, content_type: str = "application/json") -> web.Response:
    reply = web.Response(status=status, body=text.encode(), content_type=content_type)
    reply.force_close()  # idle connections would use up the process's file descriptors
    return reply


def _as_chat_choice(choice: dict[str, Any]) -> dict[str, Any]:
    pairs = zip(choice["logprobs"]["tokens"], choice["logprobs"]["token_logprobs"], strict=True)
    return {
        "index": choice["index"],
        "message": {"role": "assistant", "content": choice["text"]},
        "finish_reason": choice["finish_reason"],
        "logprobs": {"content": [{"token": t, "logprob": p, "top_logprobs": []} for t, p in pairs]},
    }


def _as_chunk(response: Response) -> Response:
    """The only chunk of a stream, which holds the whole reply."""
    if response["object"] != "chat.completion":
        return response
    choices = [choice | {"delta": choice["message"]} for choice in response["choices"]]
    return response | {"object": "chat.completion.chunk", "choices": choices}
