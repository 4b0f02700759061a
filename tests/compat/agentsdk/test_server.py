import os
import socket

from agentic_rl.compat.agentsdk.server import is_own_user


def test_only_a_live_connection_of_this_user_passes(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        ports = client.getsockname()[1], server.getsockname()[1]
        assert is_own_user(*ports)
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
            assert not is_own_user(*ports)
        client.shutdown(socket.SHUT_RDWR)  # a close is not enough while a fork holds the socket
        assert not is_own_user(*ports)
