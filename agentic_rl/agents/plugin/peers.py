"""Who is at the other end of a loopback connection."""

import os
from pathlib import Path

_LOOPBACK = "0100007F"  # as Linux lists 127.0.0.1, also at the end of its IPv6 form
_ESTABLISHED = "01"


def is_own_user(peer_port: int, own_port: int) -> bool:
    """A plugin's HTTP client sends no key of ours, but the kernel knows who owns its socket."""
    ends = (f"{_LOOPBACK}:{peer_port:04X}", f"{_LOOPBACK}:{own_port:04X}")
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for line in table.read_text().splitlines():
            _, local, remote, state, _, _, _, user, *_ = line.split()
            if local.endswith(ends[0]) and remote.endswith(ends[1]) and state == _ESTABLISHED:
                return int(user) == os.geteuid()
    return False
