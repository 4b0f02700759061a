"""A stand-in for a paid API, on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def service(answer, models=()):
    """`answer(body)` gives a status, JSON or text, and maybe headers. Yields URL and calls."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200 if models else 404, {"data": models})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.headers["Path"] = self.path
            heard.append((self.headers, body))
            self.send(*answer(body))

        def send(self, status, value, *headers):
            data = (value if isinstance(value, str) else json.dumps(value)).encode()
            with suppress(ConnectionError):  # the caller may have given up
                self.send_response(status)
                usual = {"Content-Type": "application/json", "Content-Length": len(data)}
                for name, text in (usual | dict(*headers)).items():
                    self.send_header(name, str(text))
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", heard
        server.shutdown()


def refusal(status, message, **fields):
    return status, {"error": {"message": message, **fields}}


def completion(content, finish_reason="stop", **message):
    message = {"role": "assistant", "content": content, **message}
    choice = {"index": 0, "finish_reason": finish_reason, "message": message}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}
