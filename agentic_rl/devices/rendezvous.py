"""How the processes of a collective find each other."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import FileStore, PrefixStore, Store, TCPStore


@dataclass(frozen=True)
class FileRendezvous:
    """For one machine, where it needs no open port."""

    folder: Path

    def store(self, group: str, size: int) -> Store:
        return FileStore(str(self.folder / group), size)


@dataclass(frozen=True)
class TcpRendezvous:
    host: str
    port: int

    def store(self, group: str, size: int) -> Store:
        return PrefixStore(group, TCPStore(self.host, self.port))


Rendezvous = FileRendezvous | TcpRendezvous


@contextmanager
def serve_rendezvous(host: str) -> Iterator[TcpRendezvous]:
    """Left to open its own socket, the store would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    server = TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    yield TcpRendezvous(host, server.port)
