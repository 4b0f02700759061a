"""The program's side of `hubs/program.py`: starting up, and answering lines of JSON."""

import importlib
import importlib.util
import json
import os
import random
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

MAX_LINE_BYTES = 2**26


class RefusedError(Exception):
    """A problem whose message says all that is needed."""


@dataclass
class Host:
    config: dict[str, Any]  # the `hub` section
    control: socket.socket  # it becomes readable when the program is to end
    listener: socket.socket
    is_ready: bool = False

    def ready(self, **facts: Any) -> None:
        self.is_ready = True
        self.control.sendall(encoded({"result": facts}))


def main(control_fd: int, listener_fd: int) -> None:
    control, listener = socket.socket(fileno=control_fd), socket.socket(fileno=listener_fd)
    for own in (control, listener):
        own.set_inheritable(False)
    with control.makefile("rb") as lines:
        host = Host(json.loads(lines.readline()), control, listener)
    name = host.config["name"]
    if not importlib.util.find_spec(name):
        control.sendall(encoded({"is_missing": True}))
        return
    try:
        importlib.import_module(f"{__package__}.{name}").serve(host)
    except Exception as error:
        if host.is_ready:
            raise
        control.sendall(encoded(failure(error)))


def encoded(message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


def failure(error: BaseException) -> dict[str, str]:
    """The answer for an error, whose traceback starts at the library's first frame."""
    if isinstance(error, RefusedError):
        return {"error": str(error)}
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return {"error": "".join(traceback.format_exception(type(error), error, frames)).rstrip()}


def seed_globals(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def serve_forked(host: Host, methods: dict[str, Callable[..., Any]]) -> None:
    """Each connection gets a copy of this process, and so its own globals and random state."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while host.control not in select.select([host.control, host.listener], [], [])[0]:
        with host.listener.accept()[0] as connection:
            if not os.fork():
                try:
                    host.listener.close()  # or callers would queue at a program that has died
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _answer_all(connection, methods)
                finally:
                    os._exit(0)
    os.killpg(0, signal.SIGKILL)  # with any copy that is stuck


def _answer_all(connection: socket.socket, methods: dict[str, Callable[..., Any]]) -> None:
    with suppress(ConnectionError):
        for request in map(json.loads, connection.makefile("rb")):
            connection.sendall(encoded({"busy": os.getpid()}))
            try:
                answer = encoded({"result": methods[request["method"]](**request["arguments"])})
            except BaseException as error:
                answer = encoded(failure(error))
            connection.sendall(answer)
