"""Serving an OpenEnv app on the program's socket, so that it opens no port."""

import threading

import uvicorn
from uvicorn.importer import ImportFromStringError, import_from_string

from agentic_rl.hubs.programs.serving import MAX_LINE_BYTES, Host, RefusedError


def serve(host: Host) -> None:
    try:
        app = import_from_string(host.config["env"])
    except ImportFromStringError as error:
        raise RefusedError(
            f"{error} Give a URL, or module:app, which is looked for in hub.folder too"
        ) from error
    # Both ends are on one machine, so a late answer to a ping only means a busy loop.
    options = {"ws_ping_interval": None, "ws_max_size": MAX_LINE_BYTES, "log_level": "warning"}
    server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=5, **options))

    def end_with_the_caller() -> None:
        host.control.recv(1)
        server.should_exit = True

    host.ready()
    threading.Thread(target=end_with_the_caller, daemon=True).start()
    server.run([host.listener])
