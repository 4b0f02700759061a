"""How the processes of a collective find each other, and how long they wait."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from torch.distributed import FileStore, PrefixStore, Store, TCPStore, distributed_c10d

# For every store and collective. A rank may rightly wait for as long as another one works, so a
# hang is left to the watchdog, which knows whether any does. In milliseconds, it fits 31 bits.
TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class FileRendezvous:
    """A meeting place in a folder, for one machine. It needs no open port."""

    folder: Path

    def store(self, group: str, size: int) -> Store:
        store = FileStore(str(self.folder / group), size)
        store.set_timeout(TIMEOUT)
        return store


@dataclass(frozen=True)
class TcpRendezvous:
    host: str
    port: int

    def store(self, group: str, size: int) -> Store:
        client = TCPStore(self.host, self.port)  # it connects at once, or never will
        client.set_timeout(TIMEOUT)
        return PrefixStore(group, client)


Rendezvous = FileRendezvous | TcpRendezvous


def lengthen_default_timeouts() -> None:
    """For a library that makes groups with torch's defaults, of 10 and 30 minutes."""
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        if not hasattr(distributed_c10d, name):
            raise RuntimeError(f"this torch has no {name}, so its collectives would time out")
        setattr(distributed_c10d, name, TIMEOUT)


@contextmanager
def serve_rendezvous(host: str) -> Iterator[TcpRendezvous]:
    """Serves a store on `host` alone. With a socket of its own, it would listen everywhere."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    server = TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    yield TcpRendezvous(host, server.port)


@contextmanager
def connecting_quietly() -> Iterator[None]:
    """Silences standard output, where torch 2.10's gloo prints a line for every group it joins."""
    sys.stdout.flush()
    console, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(console, 1)
        os.close(console)
        os.close(nowhere)
