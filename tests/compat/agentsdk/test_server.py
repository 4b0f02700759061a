import asyncio
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from agentic_rl.compat.agentsdk.server import is_own_user, start_server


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


def call(address, body=b"{}", method="POST"):
    with closing(HTTPConnection(address, timeout=30)) as connection:
        connection.request(method, "/v1/completions", body)
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())


async def answers(request):
    return {"choices": []}


def test_another_user_and_another_method_are_refused(monkeypatch):
    address = start_server(answers, template=None)
    assert call(address, method="GET")[0] == 501
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    message = "only the user who started the run may call this"
    assert call(address) == (403, {"error": {"message": message, "type": "Forbidden"}})


@pytest.mark.parametrize(("size", "status"), [(0, 400), (2**24, 200), (2**24 + 1, 400)])
def test_a_body_may_have_16_mib(size, status):
    assert call(start_server(answers, template=None), b"{}".ljust(size)[:size])[0] == status


def test_a_whole_batch_can_wait_at_once():
    batch, waiting, all_here = 100, [], asyncio.Event()

    async def answers_all_together(request):
        waiting.append(request)
        if len(waiting) == batch:
            all_here.set()
        await all_here.wait()
        return {"choices": []}

    address = start_server(answers_all_together, template=None)
    with ThreadPoolExecutor(batch) as threads:
        assert {status for status, _ in threads.map(call, [address] * batch)} == {200}
