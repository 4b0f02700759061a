"""A plugin's `server_addresses`: its completions over HTTP, in OpenAI's format."""

import json
import os
import threading
import time
import uuid
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.agents.external import SecondModelError
from agentic_rl.agents.template import ChatTemplate
from agentic_rl.compat.agentsdk.completions import chat_prompt
from agentic_rl.compat.agentsdk.dual_call import Response

_LOOPBACK = "0100007F"  # as Linux lists 127.0.0.1, also at the end of its IPv6 form
_ESTABLISHED = "01"
Complete = Callable[[dict[str, Any]], Response]
_MAX_BODY_BYTES = 16 * 2**20
_ROUTES = {"/v1/completions": "text_completion", "/v1/chat/completions": "chat.completion"}


def is_own_user(peer_port: int, own_port: int) -> bool:
    """A plugin's HTTP client sends no key of ours, but the kernel knows who owns its socket."""
    ends = (f"{_LOOPBACK}:{peer_port:04X}", f"{_LOOPBACK}:{own_port:04X}")
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for line in table.read_text().splitlines():
            _, local, remote, state, _, _, _, user, *_ = line.split()
            if local.endswith(ends[0]) and remote.endswith(ends[1]) and state == _ESTABLISHED:
                return int(user) == os.geteuid()
    return False


def start_server(complete: Complete, template: ChatTemplate) -> str:
    server = _Server(("127.0.0.1", 0), partial(_Handler, complete, template))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024  # a whole batch connects at once


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, complete: Complete, template: ChatTemplate, *args: Any) -> None:
        self._complete, self._template = complete, template
        super().__init__(*args)

    def do_POST(self) -> None:
        if not is_own_user(self.client_address[1], self.connection.getsockname()[1]):
            self._refuse(HTTPStatus.FORBIDDEN, "only the user who started the run may call this")
            return
        if self.path not in _ROUTES:
            self._refuse(HTTPStatus.NOT_FOUND, f"the routes are {' and '.join(_ROUTES)}")
            return
        try:
            request = self._read_request()
            streams = request.pop("stream", False)
            response = self._answer(request)
        except (ValueError, TypeError, KeyError, ContextFullError, SecondModelError) as error:
            self._refuse(HTTPStatus.BAD_REQUEST, f"{type(error).__name__}: {error}")
        except Exception as error:  # a sampler's failure also fails the batch
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, f"{type(error).__name__}: {error}")
        else:
            self._send(HTTPStatus.OK, *(_events if streams else _json)(response))

    def log_message(self, *_: Any, **__: Any) -> None:
        """Log nothing, where the base class prints a line for every request."""

    def _read_request(self) -> dict[str, Any]:
        if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= _MAX_BODY_BYTES:
            raise ValueError(f"a body needs a Content-Length of 1 to {_MAX_BODY_BYTES} bytes")
        return dict(json.loads(self.rfile.read(size)))

    def _answer(self, request: dict[str, Any]) -> Response:
        kind, model = _ROUTES[self.path], request.get("model", "")
        if kind == "chat.completion":
            request["prompt"] = chat_prompt(self._template, request.pop("messages"))
        response = dict(self._complete(request))
        if kind == "chat.completion":
            response["choices"] = list(map(_as_chat_choice, response["choices"]))
        names = {"id": uuid.uuid4().hex, "object": kind, "model": model}
        return response | names | {"created": int(time.time())}

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(status, *_json({"error": {"message": message, "type": status.phrase}}))

    def _send(self, status: HTTPStatus, content_type: str, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body := text.encode())))
        self.end_headers()
        self.wfile.write(body)


def _json(value: Response) -> tuple[str, str]:
    return "application/json", json.dumps(value)


def _events(response: Response) -> tuple[str, str]:
    return "text/event-stream", f"data: {json.dumps(_as_chunk(response))}\n\ndata: [DONE]\n\n"


def _as_chat_choice(choice: dict[str, Any]) -> dict[str, Any]:
    pairs = zip(choice["logprobs"]["tokens"], choice["logprobs"]["token_logprobs"], strict=True)
    return {
        "index": choice["index"],
        "message": {"role": "assistant", "content": choice["text"]},
        "finish_reason": choice["finish_reason"],
        "logprobs": {"content": [{"token": t, "logprob": p, "top_logprobs": []} for t, p in pairs]},
    }


def _as_chunk(response: Response) -> Response:
    """A stream has the whole reply in its one chunk."""
    if response["object"] != "chat.completion":
        return response
    choices = [choice | {"delta": choice["message"]} for choice in response["choices"]]
    return response | {"object": "chat.completion.chunk", "choices": choices}
