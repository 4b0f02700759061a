"""A local server that answers ModelScope's own client for one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse


@contextmanager
def modelscope(files, cache, monkeypatch):
    contents = {name: text.encode() for name, text in files.items()}
    listing = [
        {
            "Path": name,
            "Type": "blob",
            "Size": len(data),
            "Sha256": hashlib.sha256(data).hexdigest(),
        }
        for name, data in contents.items()
    ]

    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            wanted = parse_qs(urlparse(self.path).query).get("FilePath")
            answer = {"Code": 200, "Data": {"Files": listing}}
            body = contents[wanted[0]] if wanted else json.dumps(answer).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MODELSCOPE_CACHE", str(cache))
        monkeypatch.setattr("modelscope_hub.config._default_config", None)
        monkeypatch.setenv("HOME", str(cache))
        try:
            yield
        finally:
            server.shutdown()
    assert not any("Acceleration" in path for path in asked)  # it would name a metadata server
