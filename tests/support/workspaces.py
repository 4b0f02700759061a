"""A workspace for blocking tests, and SWE-ReX's own server in place of a container."""

import asyncio
import re
import secrets
import subprocess
import sys
from contextlib import closing, contextmanager


class Opened:
    """Calls a workspace's methods, and waits for them."""

    def __init__(self, workspace, loop):
        self.workspace, self.wait = workspace, loop.run_until_complete

    def __call__(self, command, **options):
        return str(self.run(command, **options))

    def __getattr__(self, name):
        return lambda *given, **named: self.wait(getattr(self.workspace, name)(*given, **named))


@contextmanager
def opened(workspace):
    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(workspace.__aenter__())
        try:
            yield Opened(workspace, loop)
        finally:
            loop.run_until_complete(workspace.__aexit__())


@contextmanager
def rex_server(folder):
    """Yields a maker of deployments, and the process. Nothing contains what this server runs."""
    from swerex.deployment.remote import RemoteDeployment

    token = secrets.token_hex()
    words = ["-m", "swerex", "--host", "127.0.0.1", "--port", "0", "--auth-token", token]
    with subprocess.Popen(
        [sys.executable, *words], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as server:
        try:
            ports = (re.search(rb"running on http://127.0.0.1:(\d+)", s) for s in server.stderr)
            port = int(next(filter(None, ports))[1])
            yield lambda: RemoteDeployment(port=port, auth_token=token), server
        finally:
            server.kill()
